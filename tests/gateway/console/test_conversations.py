"""Nothing that a person typed or received is lost by accident: not to a reload, a retry or another tab."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.console_page import CHAT, PASTE, answer, button, chat, click_to_send, contents, second_tab, send
from tests.support.scripted import COUNTING

pytestmark = pytest.mark.slow

UNAVAILABLE = {"status": 503, "json": {"error": {"message": "No worker came back.", "code": "no_worker"}}}


def names(page):
    return page.locator("#chat-list .name span")


def reopen(page, name):
    button(page, "History").click()
    names(page).filter(has_text=name).click()
    expect(page.locator("#chats")).to_be_hidden()


def exported(page, name):
    with page.expect_download() as download:
        button(page, name).click()
    return download.value.suggested_filename, download.value.path().read_text(encoding="utf-8")


def test_a_reload_keeps_the_conversation_the_draft_and_half_an_answer(tab, pair):
    page = tab(pair.url)
    page.get_by_label("Instruct").check()
    chat(page, "«<think>Hm.</think>**One**»")
    send(page, "Count")
    page.evaluate(PASTE)
    page.get_by_label("Message").press("Control+V")
    expect(page.locator("#pictures img")).to_have_count(1)
    expect(page.locator(".answer").last).to_contain_text("10 11 12")
    asked = []
    page.on("dialog", lambda dialog: (asked.append(dialog.type), dialog.accept()))
    page.keyboard.type("A draft")
    seen = page.locator(".answer").last.inner_text()
    page.reload()

    expect(page.get_by_label("Message")).to_have_value("A draft")
    expect(page.locator("#pictures img")).to_have_js_property("naturalWidth", 3)
    expect(page.locator(".answer strong")).to_have_text("One")
    kept = answer(page).inner_text()
    assert kept.startswith(seen) and COUNTING.startswith(kept) and asked == ["beforeunload"]
    expect(page.locator(".figures").last).to_contain_text(re.compile(r"\d+ tokens"))
    page.locator("summary").first.click()
    expect(page.get_by_text("Hm.", exact=True)).to_be_visible()

    other = second_tab(page)  # and so does closing the tab
    page.close()
    reopen(other, "One")
    expect(other.get_by_label("Message")).to_have_value("A draft")
    expect(other.locator(".turn")).to_have_count(2)


def test_conversations_are_listed_renamed_exported_and_deleted(tab, pair):
    page = tab(pair.url)
    chat(page, "«First»")
    button(page, "New chat").click()
    page.get_by_label("Message").fill("Only a draft")
    button(page, "New chat").click()
    send(page, "Count")
    reopen(page, "First")  # the answer goes on meanwhile
    assert contents(send(page, "More")) == [("user", "«First»"), ("assistant", "First"), ("user", "More")]
    answer(page)
    reopen(page, "Count")
    expect(page.locator(".answer")).to_contain_text("1 2 3")
    button(page, "Stop").click()

    button(page, "History").click()
    expect(names(page)).to_have_text(["«First»", "Count", "Only a draft"])
    first = page.locator("#chat-list li").first
    button(first, "Rename").click()
    page.keyboard.type("../<b>Café</b>")
    page.keyboard.press("Enter")
    page.reload()
    button(page, "History").click()
    expect(names(page).first).to_have_text("../<b>Café</b>")
    with page.expect_download() as download:
        button(first, "Export").click()
    [saved] = json.loads(download.value.path().read_bytes())["conversations"]
    assert download.value.suggested_filename == "b-Café-b.json"
    assert [text for _, text in contents(saved)] == ["«First»", "First", "More", "First"]
    page.get_by_label("Export format").select_option("Markdown")
    name, text = exported(page, "Export all")
    assert name == "Baton-chats.md" and "## You\n\nMore\n\n## scripted\n\nFirst\n" in text
    assert "## Draft\n\nOnly a draft" in text

    button(first, "Delete").click()
    button(page, "Cancel").click()
    expect(names(page)).to_have_count(3)
    button(first, "Delete").click()
    button(page.get_by_role("alertdialog"), "Delete").click()
    expect(names(page)).to_have_text(["Count", "Only a draft"])
    page.reload()
    button(page, "History").click()
    expect(names(page)).to_have_text(["Count", "Only a draft"])
    button(page, "Delete all").click()
    button(page.get_by_role("alertdialog"), "Delete").click()
    expect(page.locator(".turn")).to_have_count(0)
    expect(names(page)).to_have_count(0)
    left = "async () => (await (await import('./console/storage.js')).readField('summary')).length"
    assert page.evaluate(left) == 0


def test_retry_and_edit_add_versions_and_replace_nothing(tab, pair):
    page = tab(pair.url)
    chat(page, "«Good»")
    held = []
    page.route(CHAT, lambda route: held.append(route))
    for ending in "refused", "stopped", "answered":
        with page.expect_request(CHAT):
            button(page, "Retry").click()
        expect(page.locator(".waiting")).to_contain_text("Asking again")
        expect(page.locator(".answer")).to_have_text("Good")
        if ending == "refused":
            held[-1].fulfill(**UNAVAILABLE)
            expect(page.get_by_role("alert")).to_have_text(
                "The retry failed, so this answer stays. No worker came back."
            )
        elif ending == "stopped":
            button(page, "Stop").click()
            held[-1].abort()
        else:
            held[-1].continue_(post_data=held[-1].request.post_data_json | {"max_tokens": 1})
    expect(answer(page)).to_have_text(re.compile("^Go?$"))
    expect(page.locator(".versions")).to_contain_text("2 of 2")
    page.unroute(CHAT)
    button(page, "Previous version").click()
    assert contents(send(page, "And?")) == [("user", "«Good»"), ("assistant", "Good"), ("user", "And?")]
    answer(page)

    button(page.locator(".turn").first, "Edit").click()
    page.get_by_label("Edited text").first.fill("«Better»")
    page.reload()
    expect(page.get_by_label("Edited text").first).to_have_value("«Better»")
    assert contents(click_to_send(page, "Save and send")) == [("user", "«Better»")]
    expect(page.locator(".answer")).to_have_text(["Better"])
    answer(page)
    button(page, "Previous version").dblclick()
    expect(page.locator(".question")).to_have_text(["«Good»", "And?"])
    button(page, "History").click()
    assert len(json.loads(exported(page, "Export")[1])["conversations"][0]["turns"]) == 4


def test_a_message_with_no_answer_is_sent_again_unless_the_page_says_otherwise(tab, pair):
    page = tab(pair.url)
    page.route(CHAT, lambda route: route.fulfill(**UNAVAILABLE), times=2)
    chat(page, "My name is Ann.")
    click_to_send(page, "Retry")
    answer(page)
    expect(page.locator(".versions")).to_be_hidden()  # of two attempts that gave nothing
    assert contents(send(page, "«Who?»")) == [("user", "My name is Ann."), ("user", "«Who?»")]
    expect(answer(page)).to_have_text("Who?")

    chat(page, "x" * 5000)  # which would fail every later request
    expect(page.locator(".turn").last.get_by_text("Left out of later requests")).to_be_visible()
    button(page.locator(".turn").first, "Leave out").click()
    assert contents(send(page, "So?")) == [("user", "«Who?»"), ("assistant", "Who?"), ("user", "So?")]
    answer(page)
    button(page.locator(".turn").first, "Include").click()
    assert contents(click_to_send(page, "Retry"))[0] == ("user", "My name is Ann.")


def test_two_tabs_keep_their_own_system_prompts_and_share_a_conversation(tab, pair):
    first = tab(pair.url)
    second = second_tab(first)
    for page in first, second:
        button(page, "Settings").click()
    first.get_by_label("System prompt").fill("Be a pirate.")
    second.get_by_label("Top-k").fill("5")
    third = second_tab(first)  # starts with the latest of each
    expect(third.get_by_label("System prompt")).to_have_value("Be a pirate.")
    expect(third.get_by_label("Top-k")).to_have_value("5")
    second.get_by_label("System prompt").fill("Be a poet.")
    for page, system in (first, "Be a pirate."), (second, "Be a poet."), (third, "Be a pirate."):
        page.reload()
        expect(page.get_by_label("System prompt")).to_have_value(system)
    third.close()

    chat(first, "«Ahoy»")
    reopen(second, "Ahoy")
    assert contents(send(second, "Two"))[:2] == [("system", "Be a pirate."), ("user", "«Ahoy»")]
    expect(first.locator(".answer")).to_have_text(["Ahoy", "Ahoy"])
    second.get_by_label("Message").fill("Three")
    expect(first.get_by_label("Message")).to_have_value("Three")
    assert len(click_to_send(first, "Send")["messages"]) == 6
    answer(first)
    second.reload()
    expect(second.locator(".question")).to_have_text(["«Ahoy»", "Two", "Three"])


BROKEN_STORAGE = {
    "forbidden": "indexedDB.open = () => { throw new DOMException('No.', 'SecurityError') }",
    "full": """const put = IDBObjectStore.prototype.put;
        IDBObjectStore.prototype.put = function (record) {
            if (!sessionStorage.room) throw new DOMException('No.', 'QuotaExceededError');
            return put.call(this, record);
        }""",
}


@pytest.mark.parametrize("fault", BROKEN_STORAGE)
def test_storage_that_fails_is_said_and_the_chat_can_still_be_exported(tab, pair, fault):
    page = tab(pair.url, script=BROKEN_STORAGE[fault])
    chat(page, "«Kept»")
    expect(page.get_by_role("alert")).to_contain_text("could not save")
    button(page, "History").click()
    assert '"content": "Kept"' in exported(page, "Export")[1]
    if fault == "full":  # what was missed is saved once there is room
        button(page, "Close").click()
        page.evaluate("sessionStorage.room = 1")
        page.get_by_label("Message").fill("a")
        expect(page.get_by_role("alert")).to_be_hidden()
        page.reload()
        expect(page.locator(".answer")).to_have_text("Kept")
