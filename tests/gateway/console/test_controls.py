"""The console's buttons do what was meant, and its messages name the real cause."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.console import KEY
from tests.support.console_page import CHAT, PHONE, answer, button, chat, click_to_send, clipboard, contents, send
from tests.support.scripted import ScriptedWorker
from tests.support.servers import Server

pytestmark = pytest.mark.slow


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_the_second_click_of_two_presses_no_other_button(tab, pair):
    page = tab(pair.url)
    message = page.get_by_label("Message")
    for twice in page.mouse.dblclick, lambda *at: (page.mouse.click(*at), page.mouse.click(*at)):  # as iOS counts taps
        button(page, "New chat").click()
        message.fill("Count")
        twice(*centre(button(page, "Send")))
        expect(page.locator(".answer")).to_contain_text("10 11 12")
        message.fill("A draft")
        twice(*centre(button(page, "Stop")))
        expect(page.locator(".figures")).to_contain_text("Stopped")
        expect(message).to_have_value("A draft")
        expect(page.locator(".turn")).to_have_count(1)

    button(page, "History").click()
    button(page, "Delete").click()
    page.mouse.move(*centre(button(page.get_by_role("alertdialog"), "Delete")))  # as if it had opened under the pointer
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    expect(page.get_by_role("alertdialog")).to_be_visible()


def test_code_can_be_copied_while_it_streams_and_a_failed_turn_has_nothing_to_copy(tab, pair):
    page = tab(pair.url)
    code = "\n".join(str(number) for number in range(700))
    send(page, f"«```\n{code}\n```»")
    block = page.locator(".code code")
    expect(block).to_contain_text("60\n61")  # it scrolls by now
    page.mouse.move(*centre(button(page, "Copy code")))
    page.mouse.down()
    pressed = block.text_content()
    expect(block).not_to_have_text(pressed)
    page.mouse.up()
    expect(button(page, "Copied")).to_be_visible()
    copied = clipboard(page)
    assert len(pressed) < len(copied) < len(code) and code.startswith(copied)
    page.keyboard.press("Escape")

    chat(page, "x" * 5000)
    expect(button(page.locator(".turn").last, "Copy")).to_be_hidden()
    button(page, "New chat").click()
    chat(page, "«```\n```»")
    button(page, "Copy code").click()
    expect(button(page, "Nothing to copy")).to_be_visible()
    assert clipboard(page) == copied


def test_the_key_dialog_closes_by_touch_forgets_a_key_and_stops_no_polling(tab, pair):
    page = tab(pair.url, **PHONE)
    dialog = page.get_by_role("dialog")
    page.get_by_label("Message").fill("A draft")
    button(page, "Key").tap()
    button(page, "Forget key").tap()
    expect(page.locator("#health")).to_have_text("No key")
    expect(page.locator(".worker")).to_have_count(0)
    assert KEY not in page.evaluate("JSON.stringify(sessionStorage)")

    page.reload()
    expect(page.get_by_label("Message")).to_have_value("A draft")
    expect(page.locator("#health")).to_have_text("No key")
    if dialog.is_hidden():  # it doesn't open over a draft that has the focus
        button(page, "Key").tap()
    button(page, "Close").tap()
    expect(dialog).to_be_hidden()
    button(page, "Key").tap()
    page.touchscreen.tap(170, 20)
    expect(dialog).to_be_hidden()

    button(page, "Key").tap()
    status = pair.http.get("/status").json()
    page.route("**/status", lambda route: route.fulfill(json=status))  # as after a restart without keys
    expect(page.locator("#health")).to_contain_text("ready")
    expect(dialog).to_be_hidden()


def test_adapters_are_offered_and_a_base_model_that_the_key_lacks_is_not(tab, pair):
    page, status = tab(pair.url), pair.http.get("/status").json()
    status["workers"][0]["adapters"] = [{"name": "legal", "warnings": ["It names another base."]}]
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(page.get_by_label("Model", exact=True).locator("option")).to_have_text(["scripted", "legal"])
    expect(page.locator(".worker").first).to_contain_text("Adapters: legal")
    expect(page.locator(".worker .warning")).to_have_text("It names another base.")
    status["allowed_models"] = ["legal"]
    expect(page.get_by_label("Model", exact=True).locator("option")).to_have_text(["legal"])
    expect(page.locator("#notice")).to_have_text("")
    page.route(CHAT, lambda route: route.abort())  # the gateway itself has no adapter
    assert send(page, "Hi")["model"] == "legal"


def test_the_fleet_says_when_the_database_is_out(tab, pair):
    page, status = tab(pair.url), pair.http.get("/status").json() | {"database_out": True}
    warning = page.get_by_text("The database is out")
    expect(warning).to_be_hidden()
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(warning).to_be_visible()
    status["database_out"] = False
    expect(warning).to_be_hidden()


def test_a_full_context_blames_what_filled_it_and_offers_a_way_on(tab, pair):
    page = tab(pair.url)
    chat(page, "x" * 4000)
    expect(page.locator(".figures")).to_contain_text("The context is full")
    chat(page, "«Hi»")
    expect(page.get_by_role("alert")).to_have_text("This conversation has filled the context of scripted.")
    assert contents(click_to_send(page, "Leave out the older half")) == [("user", "«Hi»")]
    expect(answer(page)).to_have_text("Hi")
    expect(page.locator(".turn.left-out")).to_have_count(1)

    button(page, "Include").click()
    chat(page, "«Anew»")
    assert len(click_to_send(page, "Ask in a new chat")["messages"]) == 1
    expect(page.locator(".answer")).to_have_text(["Anew"])
    answer(page)
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("s" * 5000)
    chat(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("The system prompt leaves no room")


def test_the_chat_says_at_once_that_no_worker_is_left(tab):
    with ScriptedWorker(0.01) as worker, Server("gateway", "--worker", worker.url) as server:
        page = tab(server.url, key=None)
        send(page, "Count")
        expect(page.locator(".answer")).to_contain_text("1 2 3")
        worker.process.kill()
        said = "No worker for scripted is running. {} waits up to 60 seconds for one."
        expect(page.locator(".waiting")).to_have_text(said.format("This answer"))
        button(page, "Stop").click()
        expect(page.locator("#notice")).to_have_text(said.format("A message"))
        send(page, "Anyone?")
        expect(page.locator(".waiting").last).to_have_text(re.compile("^No worker"))
        expect(page.locator(".turn").last).to_have_attribute("aria-busy", "true")
        page.close()
