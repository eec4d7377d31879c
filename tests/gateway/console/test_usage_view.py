"""The usage view, against what the answers themselves reported."""

import csv
import json
from collections import Counter

import pytest
from playwright.sync_api import expect

from tests.support.console import KEY, OTHER_KEY
from tests.support.console_page import PHONE, button
from tests.support.servers import Server

ADMIN_KEY = "admin-key-0123456789"
MARKUP = "=<img src=x>"


@pytest.fixture(scope="module")
def used(spare_workers):
    """A gateway whose two keys have had answers, and each key's requests, prompt tokens and completion tokens."""
    keys = [{"name": "ada", "key": KEY, "tokens_per_day": 5000}, {"name": MARKUP, "key": OTHER_KEY}]
    env = {"BATON_KEYS": json.dumps(keys), "BATON_ADMIN_KEY": ADMIN_KEY}
    with Server("gateway", f"--worker={spare_workers[0].url}", env=env) as server:
        totals = {KEY: Counter(), OTHER_KEY: Counter()}
        for key, tokens in (KEY, 700), (KEY, 400), (OTHER_KEY, 7):
            server.http.headers["authorization"] = f"Bearer {key}"
            usage = server.post("/v1/completions", prompt="Count", max_tokens=tokens)["usage"]
            totals[key].update(requests=1, prompt=usage["prompt_tokens"], completion=usage["completion_tokens"])
        yield server, totals


def cells(total):
    return [f"{count:,}" for count in (total["requests"], total["prompt"], 0, total["completion"])]


def open_usage(tab, server, **options):
    page = tab(server.url, **options)
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("#usage-rows tbody tr")).to_have_count(1)
    return page


def show_every_key(page, key):
    page.get_by_label("Admin key").fill(key)
    button(page, "Show every key").click()


def test_a_key_sees_its_own_rows_and_its_budget_on_a_phone(tab, used):
    server, totals = used
    page = open_usage(tab, server, **PHONE)
    day = server.http.get("/v1/usage").json()["until"]
    expect(page.locator("#usage-rows tbody td")).to_have_text([day, "ada", "scripted", *cells(totals[KEY])])
    spent = totals[KEY]["prompt"] + totals[KEY]["completion"]
    expect(page.locator("#budgets")).to_contain_text(f"{spent:,} of 5,000 tokens a day")
    assert page.evaluate("['html', '#usage-view'].map((each) => document.querySelector(each).scrollWidth)") == [340] * 2
    expect(page.locator("#usage-rows tbody td").last).to_be_in_viewport()

    page.get_by_label("To", exact=True).fill("2001-01-31")
    expect(page.locator("#usage-rows")).to_have_text("Nothing was used from 2001-01-02 to 2001-01-31, in UTC.")
    page.get_by_label("From").fill("2001-02-01")
    expect(page.locator("#usage-problem")).to_contain_text("after the last day")
    expect(page.locator("#usage-rows")).to_be_empty()


def test_the_admin_key_shows_every_key_until_it_is_forgotten(tab, used):
    server, totals = used
    page = open_usage(tab, server)
    show_every_key(page, OTHER_KEY)
    expect(page.locator("#admin-problem")).to_contain_text("needs the admin key")

    show_every_key(page, ADMIN_KEY)
    page.get_by_label("Rows by").select_option("key")
    rows = [MARKUP, *cells(totals[OTHER_KEY]), "ada", *cells(totals[KEY])]
    expect(page.locator("#usage-rows tbody td")).to_have_text(rows)
    expect(page.locator("#usage-rows tfoot td")).to_have_text(cells(totals[KEY] + totals[OTHER_KEY]))
    with page.expect_download() as download:
        button(page, "Download CSV").click()
    saved = csv.DictReader(download.value.path().read_text().splitlines())
    assert [(row["key"], row["requests"]) for row in saved] == [(f"'{MARKUP}", "1"), ("ada", "2")]
    assert ADMIN_KEY not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")

    button(page, "Forget the admin key").click()
    expect(page.locator("#usage-rows tbody .key")).to_have_text(["ada"])
    show_every_key(page, ADMIN_KEY)
    expect(page.locator("#usage-rows tbody tr")).to_have_count(2)
    button(page, "Key").click()
    button(page, "Forget key").click()
    expect(page.locator("#usage-problem")).to_contain_text("needs an API key")
    expect(page.locator("#usage-rows, #budgets")).to_have_text(["", ""])
