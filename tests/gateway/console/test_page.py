"""The console in a real browser, against a gateway with two scripted workers."""

import json
import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.console import KEY, proxy
from tests.support.console_page import CHAT, PASTE, PHONE, answer, button, clipboard, contents, send
from tests.support.programs import program
from tests.support.scripted import COUNTING
from tests.support.servers import Server, environment, eventually

pytestmark = pytest.mark.slow


def test_a_pasted_picture_is_shown_and_sent(tab, pair):
    page = tab(pair.url)
    page.evaluate(PASTE)
    for count in (1, 2):
        page.get_by_label("Message").press("Control+V")
        expect(page.locator("#pictures img")).to_have_count(count)
    button(page, "Remove this picture").click()
    image, text = send(page, "What?")["messages"][0]["content"]
    assert image["image_url"]["url"].startswith("data:image/png;base64,") and text == {"type": "text", "text": "What?"}
    expect(page.get_by_alt_text("Your picture")).to_have_js_property("naturalWidth", 3)
    expect(page.locator("#pictures img")).to_have_count(0)
    expect(page.locator(".turn .error")).to_contain_text("takes no images")


def test_a_chat_keeps_its_history_and_an_instruction_goes_alone(tab, pair):
    page = tab(pair.url)
    first = "«Some **bold** text, 你好 🦀, and a little more to take some time.»"
    send(page, first)
    expect(answer(page)).to_have_text("Some bold text, 你好 🦀, and a little more to take some time.")
    expect(answer(page).locator("strong")).to_have_text("bold")
    usage = pair.post("/v1/chat/completions", messages=[{"role": "user", "content": first}])["usage"]
    expect(page.locator(".figures")).to_have_text(re.compile(rf"^{usage['completion_tokens']} tokens · .*first in"))

    assert contents(send(page, "More")) == [("user", first), ("assistant", first[1:-1]), ("user", "More")]
    answer(page)
    page.get_by_label("Instruct").check()
    assert contents(send(page, "«Alone»")) == [("user", "«Alone»")]
    expect(answer(page)).to_have_text("Alone")
    button(page, "New chat").click()
    page.get_by_role("radio", name="Chat").check()
    assert contents(send(page, "«Anew»")) == [("user", "«Anew»")]


def test_reasoning_is_folded_and_stays_out_of_the_history(tab, pair):
    page = tab(pair.url)
    send(page, "«<think>Let me see.</think>Four.»")
    expect(answer(page)).to_have_text("Four.")
    thoughts = page.locator(".reasoning").get_by_text("Let me see.")
    expect(thoughts).to_have_count(0)  # not even parsed, while it is folded
    page.locator("summary").press("Enter")
    expect(thoughts).to_be_visible()
    assert contents(send(page, "Why?"))[1] == ("assistant", "Four.")


def test_the_settings_reach_the_worker_and_outlast_a_reload(tab, pair):
    page = tab(pair.url)
    assert send(page, "«a»").keys() == {"model", "messages", "stream", "stream_options"}
    button(page, "Settings").click()
    values = {"Temperature": 0.25, "Top-p": 0.5, "Top-k": 7, "Repetition penalty": 1.5, "Maximum tokens": 300}
    for label, value in {**values, "System prompt": "Be brief."}.items():
        page.get_by_label(label).fill(str(value))
    page.reload()
    request = send(page, "SAMPLING?")
    assert (contents(request)[0], request["max_tokens"]) == (("system", "Be brief."), 300)
    got = json.loads(answer(page).inner_text())
    assert [got[name] for name in ("temperature", "top_p", "top_k", "repetition_penalty")] == [0.25, 0.5, 7, 1.5]

    button(page, "Settings").click()
    page.get_by_label("Greedy").check()
    page.get_by_label("Maximum tokens").fill("0")
    button(page, "Settings").click()
    button(page, "Retry").click()
    expect(page.get_by_label("Maximum tokens")).to_be_focused()  # shown again, since it can't be sent
    page.get_by_label("Maximum tokens").fill("30")
    button(page, "Retry").click()
    expect(answer(page)).to_contain_text('{"temperature":0.0')
    expect(page.locator(".figures").last).to_contain_text("Reached the token limit · 30 tokens")


def test_stop_ends_the_work_and_retry_starts_again_all_by_keyboard(tab, pair):
    page = tab(pair.url, key=None)
    expect(page.get_by_role("textbox", name="API key")).to_be_focused()
    page.keyboard.insert_text(KEY)
    page.keyboard.press("Enter")
    expect(button(page, "Send")).to_be_enabled()
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type("Count")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("up")
    page.get_by_label("Message").dispatch_event("keydown", {"key": "Enter", "keyCode": 229})  # an input method's
    expect(page.locator(".turn")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(page.locator(".answer")).to_contain_text("30 31 32")
    page.keyboard.press("Escape")
    text = answer(page).inner_text()
    expect(page.locator(".figures")).to_have_text(re.compile(r"^Stopped · [\d,]+ tokens · [\d.,]+ tokens/s"))
    finished = pair.metric("request_success_total")
    eventually(lambda: not any(worker["running"] for worker in pair.workers))
    assert pair.metric("request_success_total") == finished and COUNTING.startswith(text)

    page.keyboard.press("Shift+Tab")
    expect(button(page, "Retry")).to_be_focused()
    with page.expect_request(CHAT) as sent:
        page.keyboard.press("Enter")
    assert contents(sent.value.post_data_json) == [("user", "Count\nup")]
    page.keyboard.press("Tab")
    expect(button(page, "Stop")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".figures")).to_contain_text("Stopped")
    expect(page.get_by_label("Message")).to_be_focused()


def test_errors_show_before_and_within_an_answer_and_the_chat_goes_on(tab, pair):
    page = tab(pair.url)
    send(page, "x" * 5000)
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 4096")
    assert len(send(page, "«half» FAIL!")["messages"]) == 1
    expect(answer(page)).to_have_text("half")
    expect(page.get_by_role("alert").last).to_contain_text("The script ran out.")


def test_a_lost_gateway_is_an_error_and_not_an_ending(tab, spare_workers):
    alive = next(worker for worker in spare_workers if worker.process.poll() is None)
    with Server("gateway", "--worker", alive.url) as server:
        page = tab(server.url, key=None)
        send(page, "Count")
        expect(page.get_by_role("dialog")).to_be_hidden()
        expect(page.locator(".answer")).to_contain_text("1 2 3")
        server.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("The connection was lost")
        expect(page.locator("#health")).to_have_text("Offline")
        expect(page.locator(".worker .state")).to_have_text("unknown")
        expect(page.locator(".worker")).not_to_contain_text("running")
        expect(page.locator(".plot strong")).to_have_text(["–"] * 3)
        page.get_by_role("link", name="Fleet").click()
        expect(page.locator("#fleet-view").get_by_text("The server can't be reached")).to_be_visible()
        page.close()


def test_it_asks_for_a_key_until_it_has_the_right_one(tab, pair):
    page = tab(pair.url, key=None)
    field = page.get_by_role("textbox", name="API key")
    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    field.press("Escape")
    expect(button(page, "Send")).to_be_disabled()
    button(page, "Key").click()
    field.fill(f" {KEY} ")
    field.press("Enter")
    expect(button(page, "Send")).to_be_enabled()

    button(page, "Key").click()  # a wrong one doesn't replace the one that works
    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_role("alert")).to_be_visible()
    page.reload()
    send(page, "«in»")
    expect(answer(page)).to_have_text("in")
    assert KEY not in page.evaluate("JSON.stringify(localStorage) + location + document.cookie")


def test_an_answer_outlives_its_worker_and_the_fleet_view_shows_it(tab, pair, spare_workers):
    page = tab(pair.url)
    expect(page.locator("#health")).to_have_text("2 workers ready")
    send(page, "Count")
    expect(page.locator(".answer")).to_contain_text("10 11 12")
    busy = eventually(lambda: [worker for worker in pair.workers if worker["running"]])[0]
    next(worker for worker in spare_workers if worker.process.pid == busy["pid"]).process.kill()
    [failover] = eventually(lambda: pair.http.get("/status").json()["failovers"])
    expect(page.locator("#failovers")).to_contain_text(f"1 answer left {busy['id']}, keeping {failover['tokens']:,}")
    expect(page.locator(".worker", has_text=busy["id"]).locator(".state")).to_have_text("down")
    expect(page.locator(".worker[data-state=ready]")).to_contain_text(re.compile(r"1 running.*[1-9][\d.]* tokens/s"))
    expect(page.locator(".plot", has_text="Between tokens").locator("strong")).to_contain_text(" ms")
    expect(page.locator(".plot .mark")).to_have_count(3)
    expect(page.locator("#health")).to_have_text("1 of 2 ready")
    button(page, "Stop").click()
    text = answer(page).inner_text()
    assert len(text) > failover["tokens"] and COUNTING.startswith(text)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_html_from_a_model_stays_text(tab, pair):
    with proxy(pair.url, "/unused") as (bait, fetched):
        html = f'<img src="{bait}/a" onerror="window.hit=1"><script>window.hit=1</script><b>x</b> &lt; </p><!--'
        text = f"{html}\n\n# {html}\n\n- {html}\n\n```<i>\n{html}\n```\n\n[go](javascript:hit=1) ![pic]({bait}/b)"
        page = tab(pair.url)
        send(page, f"«{text}»")
        shown = answer(page).inner_text()
        assert shown.count(html) == 4 and "[go](javascript:hit=1)" in shown
        assert html in page.locator(".question").inner_text()
        expect(page.locator(".turn").locator("img, script, b, i, a:not([href^='http://127.0.0.1:'])")).to_have_count(0)
        assert page.evaluate("window.hit") is None and not fetched
    refusal = page.evaluate("() => { try { document.body.innerHTML = '<b>' } catch (error) { return error.message } }")
    assert "TrustedHTML" in refusal
    assert "TrustedHTML" in tab.problems.pop() and not tab.problems


def test_html_in_what_workers_report_stays_text(tab, pair):
    html = "<b class=made>x</b>"
    status = pair.http.get("/status").json()
    share = {"device": html, "modules": html, "weight_bytes": 1}
    said = dict.fromkeys(["id", "model", "reason", "dtype"], html) | {"warnings": [html], "placement": [share]}
    status["workers"] = [status["workers"][0] | said]
    status["failovers"] = [{"time": status["time"], "worker": html, "tokens": 1, "reason": html}]
    page = tab(pair.url)
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(page.get_by_label("Model", exact=True)).to_have_value(html)
    assert page.locator("#fleet-view").text_content().count(html) == 9
    expect(page.locator(".made")).to_have_count(0)


def test_the_copied_curl_command_runs_and_holds_no_key(tab, pair, tmp_path):
    program("curl")
    text = 'it\'s "$HOME" `echo a` $(echo b) \\n ! %s\x9b\nü'
    page = tab(pair.url)
    send(page, f"«{text}»")
    answer(page)
    page.evaluate("navigator.clipboard.writeText = undefined")  # as on plain HTTP from another machine
    button(page, "Copy as curl").click()
    expect(button(page, "Copied")).to_be_focused()
    command = clipboard(page)
    assert KEY not in command and "\x9b" not in command
    env = environment({"BATON_API_KEY": KEY, "no_proxy": "*", "CURL_HOME": os.fspath(tmp_path)})
    output = subprocess.run(["sh", "-c", command], env=env, capture_output=True, check=True, cwd=tmp_path).stdout
    chunks = [json.loads(line[6:]) for line in output.split(b"\n") if line.startswith(b"data: {")]
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text


def test_it_works_behind_a_prefix_and_gradios_address_leads_to_it(tab, pair):
    with proxy(pair.url, "/llm/baton") as (url, strays):
        page = tab(f"{url}/llm/baton/gradio_chat")
        assert page.url == f"{url}/llm/baton/"
        page.goto(f"{url}/llm/baton/gradio_chat/")
        assert page.url == f"{url}/llm/baton/"
        send(page, "«through»")
        expect(answer(page)).to_have_text("through")
        button(page, "Copy as curl").click()
        expect(button(page, "Copied")).to_be_visible()
        assert f"{url}/llm/baton/v1/chat/completions" in clipboard(page)
        page.close()
        assert not strays


def test_it_fits_a_phone_and_follows_the_theme(tab, pair):
    page = tab(pair.url, **PHONE, color_scheme="dark")
    status = pair.http.get("/status").json()
    status["workers"] = [status["workers"][0] | {"id": f"10.244.0.{n}:8001", "state": "ready"} for n in range(16)]
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(page.locator("#health")).to_have_text("16 workers ready")  # the header at its widest
    too_wide = """[...document.querySelectorAll("html, #top, #settings, #scroller, #fleet-view")]
        .filter((node) => node.scrollWidth > node.clientWidth || node.clientWidth > 340).map((node) => node.id)"""
    send(page, f"«{'w' * 60}\n```\n{'c' * 60}\n```»")
    expect(answer(page).locator("pre")).to_have_text("c" * 60)
    button(page, "Settings").tap()  # like the keyboard, this leaves the conversation less room
    expect(page.get_by_label("Greedy")).to_be_visible()
    expect(button(page, "Retry")).to_be_in_viewport()
    assert page.evaluate(too_wide) == []
    page.get_by_role("link", name="Fleet").tap()
    expect(page.locator(".worker").first).to_be_visible()
    expect(page.get_by_label("Message")).to_be_hidden()
    assert page.evaluate(too_wide) == []

    expect(page.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")
    button(page, "Switch between light and dark").tap()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
