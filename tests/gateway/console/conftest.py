import json
import re

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.console import CHROMIUM_FLAGS, KEY
from tests.support.programs import program


@pytest.fixture(scope="module")  # no wider: Playwright holds this thread's event loop, which other tests need
def browser():
    path = program("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")  # the first is lightest
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def tab(browser):
    """Opens pages. A script's error, or a breach of the page's policy, fails the test."""
    problems, contexts = [], []

    def note(message):
        # Chromium also logs each reply that has an error's status, which some tests ask for.
        expected = re.search(r"status of (400|401|403|503)|net::ERR_", message.text)
        if message.type in ("error", "warning") and not expected:
            problems.append(message.text)

    def open_page(url, key=KEY, script=None, **options):
        permissions = ["clipboard-read", "clipboard-write"]
        # With no GPU, drawing an animation takes most of a core.
        contexts.append(browser.new_context(permissions=permissions, reduced_motion="reduce", **options))
        context = contexts[-1]
        context.set_default_timeout(60_000)
        context.on("console", note)
        context.on("weberror", lambda error: problems.append(str(error.error)))
        if key:
            context.add_init_script(f"if (location.host) sessionStorage['baton.key'] ??= {json.dumps(json.dumps(key))}")
        if script:
            context.add_init_script(script)
        page = context.new_page()
        page.goto(url)
        if key:
            expect(page.get_by_label("Model", exact=True)).to_have_value("scripted")
        return page

    open_page.problems = problems
    yield open_page
    for context in contexts:
        context.close()
    assert not problems
