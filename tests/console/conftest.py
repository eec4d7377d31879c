import json

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.console import CHROMIUM_FLAGS, KEY, OTHER_KEY
from tests.support.programs import program
from tests.support.scripted import ScriptedWorker
from tests.support.servers import Server


@pytest.fixture(scope="session")
def spare_workers():
    """Two, since one test kills one. Their template is a reasoning model's."""
    with ScriptedWorker(0.003, "qwen3") as first, ScriptedWorker(0.003, "qwen3") as second:
        yield [first, second]


@pytest.fixture(scope="session")
def keyed(spare_workers):
    keys = json.dumps([{"name": "other", "key": OTHER_KEY, "models": ["another-model"]}])
    workers = [f"--worker={worker.url}" for worker in spare_workers]
    with Server("gateway", *workers, env={"BATON_API_KEY": KEY, "BATON_KEYS": keys}) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        server.wait_for_workers()
        yield server


@pytest.fixture(scope="module")  # no wider: Playwright holds this thread's event loop, which other tests need
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


@pytest.fixture
def tab(browser):
    """Opens pages. A script's error, or a breach of the page's policy, fails the test."""
    problems, contexts = [], []

    def note(message):
        # Chromium also logs each reply that has an error's status, which some tests ask for.
        expected = any(part in message.text for part in ("status of 400", "status of 401", "net::ERR_"))
        if message.type in ("error", "warning") and not expected:
            problems.append(message.text)

    def open_page(url, key=KEY, **options):
        permissions = ["clipboard-read", "clipboard-write"]
        # With no GPU, drawing an animation takes most of a core.
        contexts.append(browser.new_context(permissions=permissions, reduced_motion="reduce", **options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("console", note)
        page.on("pageerror", lambda error: problems.append(str(error)))
        if key:
            page.add_init_script(f"sessionStorage.setItem('baton.key', JSON.stringify({json.dumps(key)}))")
        page.goto(url)
        if key:
            expect(page.get_by_label("Model", exact=True)).to_have_value("scripted")
        return page

    open_page.problems = problems
    yield open_page
    for context in contexts:
        context.close()
    assert not problems
