"""Two gateways on one PostgreSQL, and what they do when it fails."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import psycopg
import pytest

from gateway.cli.overview import overview
from tests.support.postgres import PASSWORD, Relay
from tests.support.servers import baton, eventually
from tests.support.usage import ADMIN, billed, complete, key, keyed_gateway, total

KEYS = {name: {} for name in ("ann", "bob", "both", "late", "once", "last")} | {
    "few": {"requests_per_minute": 3},
    "alone": {"requests_per_minute": 1},
    "frozen": {"requests_per_minute": 600, "tokens_per_day": 10**6},
    "wordy": {"tokens_per_minute": 4000},
    "thrifty": {"tokens_per_day": 100},
    "spent": {"tokens_per_day": 5},
}


@pytest.fixture(scope="module")
def site(postgres, worker):
    """The first gateway is patient, so that a busy machine is no outage. The second is not, and has a relay."""
    url = postgres.new_database()
    with ExitStack() as stack:
        relay = stack.enter_context(Relay(url))
        patient = "--database", url, "--database-timeout", 60
        gateways = [keyed_gateway([worker], KEYS, *flags) for flags in (patient, patient, ("--database", relay.url))]
        first, second, hasty = map(stack.enter_context, gateways)  # they have raced to migrate it
        first.http.headers.update(ADMIN)  # for its metrics
        yield SimpleNamespace(url=url, relay=relay, first=first, second=second, hasty=hasty, pair=[first, second])
        assert not any(PASSWORD in each.log or "Traceback" in each.log for each in gateways)


@pytest.fixture(autouse=True)
def working(site):
    eventually(lambda: all(is_up(each) for each in (*site.pair, site.hasty)))


def is_up(server):
    return not server.http.get("/admin/usage", headers=ADMIN).json()["partial"]


def respond(server, name="ann", **body):
    return server.http.post("/v1/responses", json=body, headers=key(name))


def stored(server, reply, name="ann", method="GET"):
    return server.http.request(method, f"/v1/responses/{reply['id']}", headers=key(name))


def text(reply):
    return reply.raise_for_status().json()["output"][0]["content"][0]["text"]


def status_text(server):
    return overview(server.url, server.http.get("/status", headers=ADMIN).json())


def test_a_burst_at_both_gets_one_allowance_of_requests(site):
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda server: complete(server, "few"), site.pair * 6))
    assert sorted(reply.status_code for reply in replies) == [200] * 3 + [429] * 9


def test_tokens_that_are_set_aside_at_one_are_missing_at_the_other_until_they_are_given_back(site):
    body = {"prompt": "Count.", "max_tokens": 3900, "stream": True}
    with site.first.http.stream("POST", "/v1/completions", json=body, headers=key("wordy")) as running:
        assert running.status_code == 200
        refused = complete(site.second, "wordy", max_tokens=3000)
        assert refused.status_code == 429 and int(refused.headers["x-ratelimit-remaining-tokens"]) < 3000
    eventually(lambda: complete(site.second, "wordy", prompt="«Hi»", max_tokens=3000).is_success, 20)


def test_a_budget_holds_across_both(site):
    replies = [complete(server, "thrifty", max_tokens=30) for server in site.pair * 4]
    served = list(itertools.takewhile(lambda reply: reply.is_success, replies))
    spent = [reply.json()["usage"]["total_tokens"] for reply in served]
    assert sum(spent[:-1]) < 100 <= sum(spent)
    assert {reply.status_code for reply in replies[len(served) :]} == {429}
    assert replies[-1].json()["error"]["code"] == "insufficient_quota"


def test_either_reports_the_usage_of_both(site):
    expected = billed(*(complete(server, "both") for server in site.pair * 2))
    eventually(lambda: [total(server, "both") for server in site.pair] == [expected] * 2)
    assert json.loads(baton("usage", "--database", site.url, "--key", "both", "--json").stdout)["total"] == expected


def test_either_continues_and_deletes_the_others_response(site):
    first = respond(site.first, input="«Line\none é»").json()
    assert stored(site.second, first).json() == first
    with site.second.client.with_options(api_key="sk-ann").responses.stream(
        model="scripted", input="Again.", previous_response_id=first["id"]
    ) as events:
        second = events.get_final_response()
    third = respond(site.first, input="And again.", previous_response_id=second.id)
    assert second.output_text == text(third) == "Line\none é"
    assert third.json()["usage"]["input_tokens"] > second.usage.input_tokens > first["usage"]["input_tokens"]
    assert respond(site.second, input=[{"id": first["output"][0]["id"]}, {"role": "user", "content": "«a»"}]).is_success

    assert [stored(site.second, first, "bob", method).status_code for method in ("GET", "DELETE")] == [404, 404]
    assert stored(site.second, first, method="DELETE").is_success
    assert stored(site.first, first).status_code == stored(site.first, {"id": "resp_%00"}).status_code == 404


def test_in_an_outage_each_goes_on_alone_and_catches_up_afterwards(site, postgres):
    before = respond(site.first, input="«Before»").json()
    assert complete(site.first, "spent").is_success
    eventually(lambda: site.second.http.get("/v1/usage", headers=key("spent")).json()["budgets"][0]["used"])
    postgres.stop()
    try:
        replies = [complete(server, "late") for server in site.pair]
        for server in site.pair:
            assert [complete(server, "alone").status_code for _ in range(2)] == [200, 429]
            assert complete(server, "spent").json()["error"]["code"] == "insufficient_quota"
        during = respond(site.first, input="Again.", previous_response_id=before["id"])
        assert text(during) == "Before"
        assert stored(site.second, before).status_code == stored(site.first, before, method="DELETE").status_code == 503

        assert total(site.first, "late") == billed(replies[0])
        assert site.first.http.get("/admin/usage?format=csv", headers=ADMIN).status_code == 503
        done = baton("usage", "--url", site.first.url, "--admin-key", "sk-admin")
        assert done.returncode == 1 and "The database is out" in done.stderr
        assert site.first.http.get("/ready").is_success and site.first.log.count("The database is out") == 1
        assert site.first.metric("database_out") == 1 and "WARNING: The database is out" in status_text(site.first)
    finally:
        postgres.start()
    eventually(lambda: total(site.second, "late") == billed(*replies))
    eventually(lambda: stored(site.second, during.json()).is_success)
    site.first.wait_for("The database is back")
    assert site.first.metric("database_out") == 0 and "database" not in status_text(site.first)


def test_answers_come_from_a_gateway_whose_database_is_frozen(site):
    site.relay.flowing.clear()
    try:
        replies = [complete(site.hasty, "frozen") for _ in range(3)]
        made = respond(site.hasty, input="«Made»")
        assert text(respond(site.hasty, input="Again.", previous_response_id=made.json()["id"])) == "Made"
    finally:
        site.relay.flowing.set()
    eventually(lambda: total(site.first, "frozen") == billed(*replies))


def test_the_tokens_of_a_stream_do_not_wait_for_it_to_be_stored(site):
    body = {"input": "«All of it»", "stream": True}
    with psycopg.connect(site.url) as connection:
        connection.execute("LOCK TABLE baton_responses")
        with site.first.http.stream("POST", "/v1/responses", json=body, headers=key("ann")) as reply:
            events = (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))
            said = ""
            while said != "All of it":
                said += next(events).get("delta", "")
            connection.rollback()
            *_, last = events
    assert stored(site.second, last["response"]).json() == last["response"]


def test_usage_counts_once_when_the_reply_to_its_commit_is_lost(site):
    site.relay.losing_commit.set()
    reply = complete(site.hasty, "once")
    eventually(lambda: not site.relay.losing_commit.is_set())
    eventually(lambda: is_up(site.hasty))
    assert total(site.first, "once") == billed(reply)


def test_a_gateway_starts_in_an_outage_and_logs_what_it_could_not_write(site, worker):
    with Relay(site.url) as relay:
        relay.flowing.clear()
        with keyed_gateway([worker], KEYS, "--database", f"{relay.url}?connect_timeout=2") as server:
            tokens = billed(complete(server, "last"))["prompt_tokens"]
            server.process.terminate()
            assert server.process.wait(60) == 0
            assert f"key=last model=scripted requests=1 prompt_tokens={tokens} " in server.log
