"""The docs point at things that exist."""

import re

import pytest

from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", re.sub(r"`.*?`", "", prose(page))):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(target))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    for path in re.findall(r"`((?:gateway|workers|tests|benchmarks|deploy|scripts|examples)/[\w./-]+)`", prose(page)):
        assert (ROOT / path).exists(), path


def test_every_message_in_the_troubleshooting_page_is_in_the_code():
    files = [*(ROOT / "gateway").rglob("*.py"), *(ROOT / "workers").rglob("*.py")]
    code = "".join(file.read_text(encoding="utf-8") for file in files)
    cells = re.findall(r"(?m)^\| (`[^|]*`) \|", prose(ROOT / "docs/troubleshooting.md"))
    messages = [message for cell in cells for message in re.findall(r"`(.*?)`", cell)]
    assert len(messages) > 20
    assert [message for message in messages if message not in code] == []
