"""Who may call what, how often, and from which web page."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import openai
import pytest

from gateway.server.routes import ROUTES
from tests.support.servers import eventually

COMPLETIONS = "/v1/completions"


def bearer(name):
    return {"authorization": f"Bearer sk-{name}"}


def complete(server, name, **body):
    return server.http.post(COMPLETIONS, json={"model": "fast", "prompt": "«ok»"} | body, headers=bearer(name))


def code(response):
    return response.status_code, response.json()["error"]["code"]


def test_only_probes_and_static_files_are_open(keyed):
    for route in ROUTES:
        path = re.sub(r"\{.*?\}", "x", route.path)
        statuses = {
            keyed.http.request(route.method, path, headers=headers).status_code
            for headers in ({}, bearer("an"), bearer("annn"), {"authorization": "Basic sk-ann"}, {"x-api-key": ""})
        }
        if route.access == "open":
            assert route.method == "GET" and (path in ("/health", "/ready") or "console" in route.handler.__module__)
            assert 401 not in statuses
        else:
            assert statuses == {401}, route.path
        if route.access == "admin":
            assert code(keyed.http.request(route.method, path, headers=bearer("ann"))) == (403, "admin_key_required")
    assert keyed.http.get("/no/such/route").status_code == 401


def test_each_sdk_sends_its_key_its_own_way(keyed):
    for key in ("sk-default", "sk-ann", "sk-bob", "sk-admin"):
        assert len(keyed.client.with_options(api_key=key).models.list().data) == 3
    with pytest.raises(openai.AuthenticationError):
        keyed.client.models.list()
    with anthropic.Anthropic(base_url=keyed.url, api_key="sk-ann", max_retries=0) as client:
        assert len(client.models.list().data) == 3
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="sk-anne").models.list()


def test_a_key_sees_only_its_models(keyed):
    listed = keyed.http.get("/v1/models", headers=bearer("narrow")).json()["data"]
    assert [model["id"] for model in listed] == ["fast", "gpt-4o"]
    for name in ("fast", "gpt-4o", None):
        assert complete(keyed, "narrow", model=name).json()["model"] == "fast"
    assert complete(keyed, "ann", model=None).status_code == 400  # it has two to choose from

    forbidden, absent = complete(keyed, "narrow", model="scripted"), complete(keyed, "narrow", model="absent")
    assert code(forbidden) == (404, "model_not_found")
    assert forbidden.text.replace("scripted", "absent") == absent.text and "scripted" not in absent.text
    assert keyed.http.get("/v1/models/scripted", headers=bearer("narrow")).text == forbidden.text
    wrong_route = keyed.http.post("/v1/embeddings", json={"input": "a"}, headers=bearer("narrow"))
    assert code(wrong_route) == (400, "wrong_route") and "scripted" not in wrong_route.text

    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    bodies = {"/v1/chat/completions": chat, "/v1/messages": chat, "/v1/responses": {"input": "a"}}
    for path, body in (bodies | {"/chat": {"prompt": "a"}, "/detokenize": {"tokens": [5]}}).items():
        for name, status in (("narrow", 404), ("ann", 200)):
            short = {"model": "scripted", "max_tokens": 1, "max_output_tokens": 1}
            assert keyed.http.post(path, json=body | short, headers=bearer(name)).status_code == status, path
    assert [each["model"] for each in keyed.http.get("/status", headers=bearer("narrow")).json()["workers"]] == ["fast"]

    nothing = complete(keyed, "stale", model=None)
    assert code(nothing) == (404, "model_not_found") and not re.search("fast|scripted", nothing.text)


def test_keys_share_cached_prefixes_only_within_a_group(keyed):
    def cached(name):
        usage = complete(keyed, name, prompt=[7] * 100, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(name) for name in ("ann", "ann", "bob", "default", "red", "blue")] == [0, 96, 0, 0, 0, 96]


def test_a_cache_salt_divides_a_keys_cache_and_opens_no_other(keyed):
    def cached(name, salt):
        usage = complete(keyed, name, prompt=[8] * 100, max_tokens=1, cache_salt=salt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    asked = [("ann", None), ("ann", "x"), ("ann", "y"), ("bob", "x"), ("ann", "x"), ("ann", None)]
    assert [cached(*each) for each in asked] == [0, 0, 0, 0, 96, 96]


def test_a_request_limit_says_when_to_come_back(keyed):
    with ThreadPoolExecutor(8) as pool:
        began = time.monotonic()
        statuses = [reply.status_code for reply in pool.map(lambda _: complete(keyed, "few"), range(40))]
    assert 20 <= statuses.count(200) <= 20 + (time.monotonic() - began) / 3 and set(statuses) == {200, 429}
    refused = eventually(lambda: (reply := complete(keyed, "few")).status_code == 429 and reply)
    assert code(refused) == (429, "rate_limit_exceeded") and "20 requests a minute" in refused.text
    assert complete(keyed, "ann").status_code == keyed.http.get("/status", headers=bearer("few")).status_code == 200
    wait = int(refused.headers["retry-after"])
    assert 1 <= wait <= 3
    time.sleep(wait)
    assert complete(keyed, "few").status_code == 200


def test_long_requests_are_charged_before_they_run_and_repaid_if_they_end_early(keyed):
    body = {"model": "scripted", "prompt": "count", "max_tokens": 2000, "n": 2, "stream": True}
    with ExitStack() as streams:
        replies = [
            streams.enter_context(keyed.http.stream("POST", COMPLETIONS, json=body, headers=bearer("flood")))
            for _ in range(8)
        ]
        assert [reply.status_code for reply in replies] == [200] + [429] * 7
        assert b"5000 tokens a minute" in replies[1].read() and 1 <= int(replies[1].headers["retry-after"]) <= 37
    eventually(lambda: complete(keyed, "flood", max_tokens=4000).status_code == 200)
    assert [complete(keyed, "flood", max_tokens=4000).status_code for _ in range(5)] == [200] * 5


def test_a_field_that_the_route_ignores_does_not_lower_the_charge(keyed):
    body = {"model": "scripted", "prompt": "count", "max_tokens": 4000, "max_output_tokens": 0, "stream": True}
    with keyed.http.stream("POST", COMPLETIONS, json=body, headers=bearer("sly")) as first:
        assert (first.status_code, complete(keyed, "sly", **body).status_code) == (200, 429)


def test_an_answer_past_its_estimate_overdraws_the_key(keyed):
    assert complete(keyed, "brief", prompt="count", max_tokens=3000).json()["usage"]["completion_tokens"] == 3000
    refused = complete(keyed, "brief", max_tokens=1)
    assert refused.status_code == 429 and 1 <= int(refused.headers["retry-after"]) <= 62


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:8000", "127.0.0.1:1", "[::1]:8000", "llm.test:443"])
def test_a_keyless_server_answers_its_own_pages(keyless, host):
    headers = {"host": host, "origin": f"http://{host}"}
    assert keyless.http.post(COMPLETIONS, json={"prompt": "«ok»"}, headers=headers).status_code == 200


@pytest.mark.parametrize("path", ["/health", "/v1/models"])
def test_a_keyless_server_refuses_other_pages(keyless, path):
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:8000", "[other.test]", ""):
        reply = keyless.http.get(path, headers={"host": host, "origin": f"http://{host}"})
        assert code(reply) == (403, "host_not_allowed") and "--allowed-hosts" in reply.text
    for origin in ("http://other.test", "null", "http://127.0.0.1:1", f"{keyless.url}.other.test", ""):
        reply = keyless.http.get(path, headers={"origin": origin})
        assert code(reply) == (403, "origin_not_allowed") and "access-control-allow-origin" not in reply.headers


def test_cors_is_only_for_listed_origins(keyed):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key,x-stainless-os"}
    listed, other = {"origin": "https://app.example.com"}, {"origin": "https://other.test"}
    preflight = keyed.http.options(COMPLETIONS, headers=asked | listed)
    assert preflight.status_code == 204
    assert preflight.headers["access-control-allow-headers"] == "x-api-key,x-stainless-os"
    for reply in (preflight, keyed.http.get("/status", headers=listed)):  # a page must be able to read its 401
        assert reply.headers["access-control-allow-origin"] == listed["origin"]
    assert code(keyed.http.options(COMPLETIONS, headers=asked | other)) == (403, "origin_not_allowed")
    behind_a_proxy = keyed.http.get("/status", headers=other | bearer("ann") | {"host": "any.test"})
    assert behind_a_proxy.status_code == 200 and "access-control-allow-origin" not in behind_a_proxy.headers
