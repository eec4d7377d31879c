"""The console's Markdown, run in the browser."""

import hashlib
import random
import tomllib

import pytest

from tests.support.servers import ROOT

RENDER = """async (texts) => {
    const { markdown } = await import("./console/markdown.js");
    return texts.map((text) => {
        const box = document.createElement("div");
        box.append(...markdown(text));
        for (const bar of box.querySelectorAll(".code > div")) bar.replaceWith(bar.firstChild.textContent);
        return box.innerHTML.replace(/ (class|title|target|rel)="[^"]*"/g, "");
    });
}"""
CASES = {
    "a *b* **c** ***d*** ~~e~~ `f`": (
        "<p>a <em>b</em> <strong>c</strong> <em><strong>d</strong></em> <s>e</s> <code>f</code></p>"
    ),
    "**a *b* c** and **d**": "<p><strong>a <em>b</em> c</strong> and <strong>d</strong></p>",
    "*a **b** c*": "<p><em>a <strong>b</strong> c</em></p>",
    "2*3*4, a * b * c, snake_case_name, __init__.py": "<p>2*3*4, a * b * c, snake_case_name, __init__.py</p>",
    r"\*a\* `*b*` ``c`d`` \(x\) C:\new": r"<p>*a* <code>*b*</code> <code>c`d</code> \(x\) C:\new</p>",
    "one\ntwo\n\n# Three\n#four\n***": "<p>one\ntwo</p><h3>Three</h3><p>#four</p><hr>",
    "3. a\n   - b\n   - c\n\n4. d\n- e": (
        '<ol start="3"><li><p>a</p><ul><li><p>b</p></li><li><p>c</p></li></ul></li><li><p>d</p></li></ol>'
        "<ul><li><p>e</p></li></ul>"
    ),
    "- a\n  ```\n  if x:\n\n      y\n  ```": (
        "<ul><li><p>a</p><div><pre><code>if x:\n\n    y</code></pre></div></li></ul>"
    ),
    "````md\n```\n# a\n````\nb": "<div>md<pre><code>```\n# a</code></pre></div><p>b</p>",
    "```python\n**cut off": "<div>python<pre><code>**cut off</code></pre></div>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "| a | b |\n|---|--:|\n| `c` | d\\|e |": (
        "<table><thead><tr><th>a</th><th>b</th></tr></thead>"
        "<tbody><tr><td><code>c</code></td><td>d|e</td></tr></tbody></table>"
    ),
    "[a](https://a.invalid/b_(c)), see https://a.invalid/d.": (
        '<p><a href="https://a.invalid/b_(c)">a</a>, see <a href="https://a.invalid/d">https://a.invalid/d</a>.</p>'
    ),
    "[**https://a.invalid/b**](https://a.invalid/c)": (
        '<p><a href="https://a.invalid/c"><strong>https://a.invalid/b</strong></a></p>'
    ),
    "[a [1] b](https://a.invalid/c?d[]=e) [\\[2\\]](<https://a.invalid/f g>)": (
        '<p><a href="https://a.invalid/c?d%5B%5D=e">a [1] b</a> <a href="https://a.invalid/f%20g">[2]</a></p>'
    ),
    "a\n\n    if *b*:\n        c\n\nd": "<p>a</p><div><pre><code>if *b*:\n    c</code></pre></div><p>d</p>",
    "__a__ and __b c__. _d_": "<p><strong>a</strong> and <strong>b c</strong>. <em>d</em></p>",
    r"\[a_1 * b_2 \\ c\] $$\{d\}$$ &lt;": r"<p>\[a_1 * b_2 \\ c\] $$\{d\}$$ &amp;lt;</p>",
    "[a][1]\n\n[1]: https://a.invalid/b": (
        '<p><a href="https://a.invalid/b">a</a></p><p>[1]: <a href="https://a.invalid/b">https://a.invalid/b</a></p>'
    ),
    "| a |\n|-|\n| b | c |": (
        "<table><thead><tr><th>a</th></tr></thead><tbody><tr><td>b</td><td>c</td></tr></tbody></table>"
    ),
    "[![a](https://a.invalid/b)](https://a.invalid/c) <javascript:d>": (
        '<p><a href="https://a.invalid/c"><span>Image: a</span></a> &lt;javascript:d&gt;</p>'
    ),
    "![a](https://a.invalid/b.png)": '<p><a href="https://a.invalid/b.png">Image: a</a></p>',
    "[a](JavaScript:b) [c](data:text/html,d) [e](//a.invalid) [f](status)": (
        "<p>[a](JavaScript:b) [c](data:text/html,d) [e](//a.invalid) [f](status)</p>"
    ),
}


@pytest.fixture(scope="module")
def render(browser, pair):
    page = browser.new_page()
    page.goto(pair.url)
    return lambda texts: page.evaluate(RENDER, texts)


def test_what_models_write(render):
    assert dict(zip(CASES, render(list(CASES)), strict=True)) == CASES


def test_no_mix_of_marks_loses_a_word(render):
    marks = ["*", "**", "_", "`", "~~", "\n", "\n\n", "\n- ", "\n1. ", "\n> ", "\n# ", "\n  ", "|", "\n|-|\n", "[", " "]
    marks += ["\n```\n", "\\", "<", "\u2028", "\r", "\t"]
    rng = random.Random(0)
    texts = ["".join(rng.choices([*marks, *"ЖЖЖЖЖЖ"], k=30)) for _ in range(800)]
    assert [html.count("Ж") for html in render(texts)] == [text.count("Ж") for text in texts]


def test_a_model_stuck_on_one_mark_does_not_break_the_page(render):
    texts = [mark * 10_000 + "Ж" for mark in ("> ", "- ", "*", "**a ", "[", "[a](", "` ", " ", "|", "1. ", "_a ")]
    assert all("Ж" in html for html in render(texts))


def test_the_library_is_served_as_published_with_its_licence(pair):
    licence = pair.http.get("/console/markdown-it.LICENSE.txt").text
    digest = hashlib.sha256(pair.http.get("/console/markdown-it.esm.min.mjs").content).hexdigest()
    assert f"SHA-256: {digest}" in licence and "Permission is hereby granted" in licence


def test_the_wheel_has_every_file_of_the_page():
    folder = ROOT / "gateway/console"
    data = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    shipped = {path for pattern in data["gateway.console"] for path in folder.glob(pattern)}
    assert shipped == {path for path in folder.rglob("*.*") if path.suffix not in (".py", ".pyc")}
