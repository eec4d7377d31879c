"""The console's Markdown, run in the browser."""

import random

import pytest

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
        "<p>a <em>b</em> <strong>c</strong> <strong><em>d</em></strong> <del>e</del> <code>f</code></p>"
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
    "![a](https://a.invalid/b.png)": '<p><a href="https://a.invalid/b.png">Image: a</a></p>',
    "[a](JavaScript:b) [c](data:text/html,d) [e](//a.invalid) [f](status)": (
        "<p>[a](JavaScript:b) [c](data:text/html,d) [e](//a.invalid) [f](status)</p>"
    ),
}


@pytest.fixture(scope="module")
def render(browser, keyed):
    page = browser.new_page()
    page.goto(keyed.url)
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
