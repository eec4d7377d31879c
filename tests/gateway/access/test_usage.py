"""Usage and budgets at one gateway, held to what its replies say."""

import csv
import io
import json
import sqlite3
import time
from contextlib import ExitStack, closing
from datetime import UTC, date, datetime

import openai
import pytest
from click.testing import CliRunner

from gateway.access.budgets import Budget, check_budgets
from gateway.access.report import as_text
from gateway.cli.main import main
from gateway.errors import ApiError
from tests.support.scripted import ScriptedWorker
from tests.support.servers import eventually
from tests.support.usage import ADMIN, COUNTS, billed, complete, key, keyed_gateway, total

FORMULA = '=HYPERLINK("x")'
KEYS = {name: {} for name in ("ann", "bob", "dialects", "leaver", "refused", "moved", FORMULA)} | {
    "daily": {"tokens_per_day": 50, "requests_per_minute": 60},
    "burst": {"tokens_per_month": 3000},
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("usage") / "baton.db"


@pytest.fixture(scope="module")
def workers():
    with ScriptedWorker(0.002) as first, ScriptedWorker(0.002) as second:
        yield [first, second]


@pytest.fixture(scope="module")
def server(workers, path):
    with keyed_gateway(workers, KEYS, "--database", f"sqlite:///{path}", "--database-timeout", 60) as server:
        server.http.headers.update(ADMIN)
        server.wait_for_workers()
        yield server


@pytest.fixture(scope="module")
def history(server, path):
    """Rows of other days, as a gateway would have written them then."""
    rows = [
        ("ann", "2020-01-31", "a", 1, 10, 5, 100),
        ("ann", "2020-02-01", "a", 2, 20, 0, 200),
        ("ann", "2020-02-01", "b", 4, 40, 0, 400),
        ("bob", "2020-02-01", "-b", 8, 80, 0, 8000),
        ("daily", "2020-02-02", "a", 1, 999, 0, 999),
    ]
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executemany("INSERT INTO baton_usage VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


def usage(*arguments, **env):
    unset = dict.fromkeys(("BATON_URL", "BATON_API_KEY", "BATON_ADMIN_KEY", "BATON_DATABASE"))
    return CliRunner().invoke(main, ["usage", *map(str, arguments)], env=unset | env)


def stream(server, name, **body):
    body = {"prompt": "Count.", "stream": True, "stream_options": {"include_usage": True}} | body
    return server.http.stream("POST", "/v1/completions", json=body, headers=key(name))


def test_a_row_adds_up_what_the_replies_said(server):
    prompt = "A long start that the cache will keep. " * 8
    replies = [
        *(complete(server, "ann", prompt=prompt) for _ in range(3)),
        complete(server, "ann", prompt=[prompt, "Another."], n=3),
        complete(server, "ann", max_tokens=500, stop="3"),  # the worker has sent tokens beyond it
    ]
    (row,) = server.http.get("/admin/usage", params={"key": "ann"}).json()["rows"]
    assert row == {"key": "ann", "model": "scripted", "day": datetime.now(UTC).date().isoformat(), **billed(*replies)}
    assert row["cached_tokens"] > 0


def test_every_dialect_counts(server):
    messages = [{"role": "user", "content": "«Hello.»"}]
    bodies = {"/v1/responses": {"input": messages}, "/v1/messages": {"messages": messages, "max_tokens": 99}}
    said = [server.http.post(path, json=body, headers=key("dialects")).json()["usage"] for path, body in bodies.items()]
    found = total(server, "dialects")
    assert (found["requests"], found["completion_tokens"]) == (2, sum(each["output_tokens"] for each in said))


def test_a_hang_up_counts_and_a_running_answer_shows(server):
    with stream(server, "leaver", max_tokens=4000) as reply:
        next(lines := reply.iter_lines())
        running = eventually(lambda: total(server, "leaver")["completion_tokens"])
        lines.close()
    logged = server.wait_for(r"status=499 key=leaver \S+ prompt_tokens=(\d+) completion_tokens=(\d+)")
    assert total(server, "leaver") == dict(zip(COUNTS, (1, int(logged[1]), 0, int(logged[2])), strict=True))
    assert running <= int(logged[2]) < 4000


def test_what_reaches_no_model_is_no_usage(server):
    assert complete(server, "refused", model="other").status_code == 404
    assert complete(server, "refused", prompt="long " * 5000).status_code == 400
    assert server.http.post("/tokenize", json={"prompt": "Hi"}, headers=key("refused")).is_success
    assert total(server, "refused") == dict.fromkeys(COUNTS, 0)


def test_a_key_sees_only_its_own(server):
    mine = complete(server, "bob")
    body = server.http.get("/v1/usage", headers=key("bob")).json()
    assert ([row["key"] for row in body["rows"]], body["total"], body["budgets"]) == (["bob"], billed(mine), [])
    assert server.http.get("/v1/usage?key=ann", headers=key("bob")).status_code == 403
    assert server.http.get("/admin/usage", headers=key("bob")).status_code == 403
    assert server.http.get("/v1/usage", headers=key("nobody")).status_code == 401
    assert "baton.db" not in server.http.get("/status", headers=key("bob")).text


@pytest.mark.usefixtures("history")
@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("until=2020-02-01&by=key", [("ann", 7), ("bob", 8)]),
        ("until=2020-02-01&by=day", [("2020-01-31", 1), ("2020-02-01", 14)]),
        ("since=2020-02-01&until=2020-02-01&key=ann&by=model", [("a", 2), ("b", 4)]),
        ("until=2020-03-01&model=a&by=model,key", [("ann", "a", 2), ("daily", "a", 1)]),  # thirty days
        ("until=0001-01-02", []),
    ],
)
def test_rows_are_chosen_and_grouped(server, query, expected):
    body = server.http.get(f"/admin/usage?{query}").json()
    assert [tuple(row.values())[:-3] for row in body["rows"]] == expected
    assert body["total"]["requests"] == sum(row[-1] for row in expected)


@pytest.mark.parametrize(
    "query", ["since=0", "until=2020-02-30", "since=9999-01-01", "by=week", "by=", "day=1", "key=%00", "key=a&key=b"]
)
def test_a_bad_query_is_refused(server, query):
    reply = server.http.get(f"/admin/usage?{query}")
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, query.partition("=")[0])


@pytest.mark.usefixtures("history")
def test_the_command_prints_the_same_from_the_server_and_from_its_database(server, path):
    days = "--since", "2020-01-01", "--until", "2020-02-01"
    routes = {
        form: server.http.get(f"/admin/usage?since={days[1]}&until={days[3]}&format={form}") for form in ("json", "csv")
    }
    for source in (("--url", server.url, "--admin-key", "sk-admin"), ("--database", f"sqlite:///{path}")):
        assert json.loads(usage(*source, *days, "--json").stdout)["rows"] == routes["json"].json()["rows"]
        assert usage(*source, *days, "--csv").stdout_bytes == routes["csv"].content
        assert usage(*source, *days, "--by", "key").stdout.splitlines()[2:6] == [
            "KEY    REQUESTS  PROMPT TOKENS  CACHED TOKENS  COMPLETION TOKENS",
            "ann           7             70              5                700",
            "bob           8             80              0              8,000",
            "Total        15            150              5              8,700",
        ]
    own = usage(*days, "--json", BATON_URL=server.url, BATON_API_KEY="sk-bob", BATON_DATABASE=f"sqlite:///{path}")
    assert json.loads(own.stdout)["total"]["requests"] == 8 and "your own key" in own.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("--json", "--csv"), "not both"),
        (("--since", "monday"), "--since: write a day as YYYY-MM-DD"),
        (("--database", "sqlite:///missing.db"), "not both"),
        ((), "--admin-key"),
    ],
)
def test_the_command_says_what_is_wrong(server, arguments, complaint):
    done = usage("--url", server.url, *arguments)
    assert done.exit_code and complaint in done.stderr and not done.stdout


def test_a_name_stays_text_in_a_spreadsheet(server):
    complete(server, FORMULA)
    reply = server.http.get("/admin/usage", params={"format": "csv", "key": FORMULA})
    (row,) = csv.DictReader(io.StringIO(reply.text))
    assert (list(row), row["key"]) == (["key", "model", "day", *COUNTS], f"'{FORMULA}")
    for name in ("+1", "-a", "@SUM(1)", "\t=1", " =1", "\r=1", "＝1", "007", "1e5", "1-2", "Mar-1", "TRUE", "'quoted"):
        assert as_text(name).startswith("'") and as_text(name).replace("'", "") == name.replace("'", "")
    assert as_text("a;=1\n@b") == "a;'=1\n'@b"
    for name in ("", "ann", "may", "gpt-4o", "01-ai/Yi-6B", "a=b", "e5-small"):
        assert as_text(name) == name


@pytest.mark.usefixtures("history")
def test_a_spent_budget_refuses_until_it_is_renewed(server):
    replies = []
    while (reply := complete(server, "daily")).is_success:
        replies.append(reply)
    spent = [each.json()["usage"]["total_tokens"] for each in replies]
    assert sum(spent[:-1]) < 50 <= sum(spent) and total(server, "daily") == billed(*replies)
    midnight = (time.time() // 86400 + 1) * 86400
    assert reply.status_code == 429 and abs(time.time() + int(reply.headers["retry-after"]) - midnight) < 60
    assert server.http.get("/v1/usage", headers=key("daily")).json()["budgets"] == [
        {"key": "daily", "period": "day", "limit": 50, "used": sum(spent), "remaining": 0, "resets_at": midnight}
    ]
    with pytest.raises(openai.RateLimitError, match="50 tokens a day") as refusal:
        server.client.with_options(api_key="sk-daily", max_retries=2).completions.create(model="scripted", prompt="a")
    assert refusal.value.code == "insufficient_quota"
    assert refusal.value.request.headers["x-stainless-retry-count"] == "0"


def test_a_burst_cannot_spend_a_budget_many_times_over(server):
    with ExitStack() as stack:
        replies = [stack.enter_context(stream(server, "burst", max_tokens=4000)) for _ in range(3)]
        assert [reply.status_code for reply in replies] == [200, 429, 429]
        assert b"running requests" in replies[1].read()
    eventually(lambda: complete(server, "burst").is_success, 20)  # what the first did not use is given back


def test_with_no_database_an_answer_that_outgrows_its_estimate_spends_the_budget_as_it_runs(workers):
    """It names no length, so it is reckoned at 1,024 tokens."""
    with keyed_gateway(workers[:1], {"long": {"tokens_per_day": 1100}}) as server:
        body = {"messages": [{"role": "user", "content": "Count."}], "stream": True}
        with server.http.stream("POST", "/v1/chat/completions", json=body, headers=key("long")):
            eventually(lambda: complete(server, "long", model="other").status_code == 429, 60)  # a 404 costs nothing
            assert server.http.get("/status", headers=ADMIN).json()["workers"][0]["running"] == 1


@pytest.mark.parametrize(
    ("now", "day", "month", "next_month"),
    [("2027-01-31T23:59:59", 10, 11, "2027-02-01"), ("2027-02-01T00:00:00", 0, 0, "2027-03-01")],
)
def test_periods_follow_the_calendar_of_utc(monkeypatch, now, day, month, next_month):
    monkeypatch.setattr(time, "time", datetime.fromisoformat(f"{now}Z").timestamp)
    spent = {date(2026, 12, 31): 100, date(2027, 1, 1): 1, date(2027, 1, 31): 10}
    assert (Budget("day", 1).used(spent), Budget("month", 1).used(spent)) == (day, month)
    with pytest.raises(ApiError, match=f"a month. It is renewed at {next_month} 00:00"):
        check_budgets([Budget("month", 5), Budget("day", 5)], spent | {date.fromisoformat(now[:10]): 5})


def test_a_failover_counts_once(server, workers):
    """The last test, since it kills a worker."""
    with stream(server, "moved", max_tokens=1500) as reply:
        lines = (line for line in reply.iter_lines() if line.startswith("data: {"))
        next(lines)
        busy = eventually(lambda: [each["id"] for each in server.workers if each["running"] == 1])
        next(worker for worker in workers if worker.url.endswith(busy[0])).process.kill()
        *_, last = lines
    said = json.loads(last.removeprefix("data: "))["usage"]
    assert server.metric("failovers_total") == 1
    assert total(server, "moved") == dict(zip(COUNTS, (1, said["prompt_tokens"], 0, 1500), strict=True))
