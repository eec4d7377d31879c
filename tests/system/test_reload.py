"""`baton reload`, under traffic. The supervisor, planner and worker processes are real; the models recite."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.alphabet import ENDLESS, recital
from tests.support.fleets import AlphabetWorker, Recital, Traffic
from tests.support.servers import Server, baton, eventually

pytestmark = pytest.mark.slow

TIGHT = 'max_memory = "1.5GiB"'  # each worker says that it holds 1 GiB


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def reload(server, status=200, **options):
    response = server.http.post("/admin/reload", **options)
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["error"]["message"]


def says(server, model=None):
    return server.post("/v1/completions", model=model, prompt=[1], max_tokens=3)["choices"][0]["text"]


def names(server):
    return [model["id"] for model in server.http.get("/v1/models").json()["data"]]


def accepts(server, key):
    return server.http.get("/v1/models", headers={"authorization": f"Bearer {key}"}).status_code == 200


def children(server):
    return {child.pid for child in psutil.Process(server.process.pid).children()}


def test_models_are_added_replaced_and_removed_beside_one_that_is_left_alone(site, pool):
    site.write(a="lower")
    with site.serve() as server, Traffic(server, model="a") as traffic:
        untouched = children(server)
        assert reload(server) == {
            "settings": [],
            "started": [],
            "stopped": [],
            "models": ["a"],
            "shrunk": [],
            "revoked": [],
        }

        slow = site.mark("upper", "slow")
        site.write(a="lower", b="upper")
        adding = pool.submit(reload, server)
        server.wait_for("worker-1 is loading")
        second = pool.submit(reload, server)
        server.wait_for("Waiting for another reload")
        assert names(server) == ["a"]
        slow.unlink()
        assert (adding.result()["started"], second.result()["started"]) == (["worker-1"], [])

        old = Recital(server, ENDLESS, model="b")
        site.write(a="lower", b="backwards")
        replacing = pool.submit(baton, "reload", "--url", server.url)
        eventually(lambda: says(server, "b") == "zyx")
        assert old.is_reciting("upper") and not replacing.done()
        old.close()
        result = replacing.result()
        assert (result.returncode, result.stdout) == (0, "Reloaded. Started: worker-2. Stopped: worker-1.\n")
        assert "worker-2 is loading" in result.stderr and "Freed the tokenizer of upper" in server.log

        site.write(a="lower")
        assert reload(server)["stopped"] == ["worker-2"]
        assert server.http.post("/v1/completions", json={"model": "b", "prompt": [1]}).status_code == 404
        assert children(server) == untouched and len(server.workers) == 1
    assert set(traffic.texts) == {recital(30)}


def test_a_config_that_fails_changes_nothing_and_adds_no_key(site):
    keys = "api_key = 'old'", "admin_key = 'admin'"
    more = *keys, "keys = [{name = 'added', key = 'added'}]"
    admin = {"headers": {"authorization": "Bearer admin"}}
    site.write(*keys, a="lower")
    with site.serve() as server:
        server.http.headers["authorization"] = "Bearer old"
        before = children(server)
        with Traffic(server):
            assert "admin key" in reload(server, 403)
            site.mark("backwards", "broken")
            for lines, models, cause in [
                (["not toml"], {"a": "upper"}, "not valid TOML"),
                (["host = '127.0.0.2'"], {"a": "upper"}, "`host` can't change"),
                (["api_key = 'same'", "admin_key = 'same'"], {"a": "upper"}, "are the same"),
                (more, {"a": "nowhere"}, "nowhere"),
            ]:
                site.write(*lines, **models)
                assert cause in reload(server, 409, **admin)
            site.write(*more, a="upper", b="backwards")  # the first of them does load
            result = baton("reload", "--url", server.url, "--admin-key", "admin")
            assert result.returncode == 1 and "Error: The weights in backwards are broken." in result.stderr
            assert (children(server), names(server), says(server)) == (before, ["a"], "abc")
            assert not accepts(server, "added")

        if psutil.POSIX:
            site.write("api_key = 'new'", a="lower")
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda: accepts(server, "new"))
            assert not accepts(server, "old")
            server.http.headers["authorization"] = "Bearer new"
            assert (children(server), says(server)) == (before, "abc")


def test_a_removed_key_stops_at_once_and_for_good_whatever_becomes_of_the_reloads(site, pool):
    def write(admin, *keys, **models):
        tables = ", ".join(f"{{name = '{key}', key = '{key}'}}" for key in keys)
        site.write(f"admin_key = '{admin}'", f"keys = [{tables}]", **models)

    def as_admin(key, status=200):
        return pool.submit(reload, server, status, headers={"authorization": f"Bearer {key}"})

    def accepted():
        return [key for key in ("one", "two", "three", "four", "root", "heir") if accepts(server, key)]

    write("root", "one", "two", "three", a="lower")
    with site.serve() as server:
        slow, _ = site.mark("upper", "slow"), site.mark("backwards", "broken")
        write("root", "two", "three", "four", a="upper")
        hanging = as_admin("root")
        server.wait_for("worker-1 is loading")
        assert accepted() == ["two", "three", "root"]

        write("heir", "three", "four", a="backwards")
        waiting = as_admin("root", 409)
        server.wait_for("Waiting for another reload")
        assert accepted() == ["three", "heir"]

        slow.unlink()  # the first applies a file that still had the key
        assert hanging.result()["revoked"] == ["one"]
        assert "stays, but for the keys that were revoked: two, admin." in waiting.result()
        assert accepted() == ["three", "four", "heir"]
        write("heir", "two", a="upper")
        assert as_admin("heir").result()["revoked"] == ["three", "four"] and accepted() == ["two", "heir"]


def test_without_room_for_both_workers_are_replaced_in_turn_and_restored_on_failure(site, pool):
    site.write(TIGHT, devices="cpu,cpu", a="lower")
    with site.serve() as server:
        server.wait_for_workers()
        with Traffic(server) as traffic:  # which names no model, and so follows a change of name too
            answers = [Recital(server, ENDLESS, prompt=[token] * 9) for token in (1, 2, 3)]
            slow = site.mark("upper", "slow")
            site.write(TIGHT, devices="cpu,cpu", b="upper")
            replacing = pool.submit(reload, server)
            server.wait_for(r"worker-0 has stopped[\s\S]*is loading")
            assert len(children(server)) <= 2 and says(server) == "abc"
            slow.unlink()
            server.wait_for("worker-1 is draining")
            assert says(server) == "ABC" and len(children(server)) == 2
            assert all(answer.is_reciting() for answer in answers)
            for answer in answers:
                answer.close()
            assert replacing.result()["models"] == ["b"]
        assert set(traffic.texts) == {recital(30), recital(30, "upper")}

        with Traffic(server, model="b"):
            site.mark("backwards", "broken")
            site.write(TIGHT, b="lower", c="backwards")  # the first has taken over by the time the second fails
            assert "broken" in reload(server, 409)
        assert "to make room for b" in server.log.partition("Going back to the old config")[2]
        assert [(each["state"], each["fingerprint"]) for each in server.workers] == [("ready", "upper")] * 2
        assert len(children(server)) == 2


def test_the_only_worker_finishes_its_answers_while_new_requests_wait(site, pool):
    site.write(TIGHT, "failover_timeout = 0", a="lower")
    with site.serve() as server:
        many = pool.submit(server.post, "/v1/completions", prompt=[[1]] * 3, n=100, max_tokens=60)
        eventually(lambda: server.workers[0]["running"])
        with Traffic(server) as traffic:
            site.write(TIGHT, "failover_timeout = 0", a="upper")
            reload(server)
        assert [choice["text"] for choice in many.result()["choices"]] == [recital(60)] * 300
        assert traffic.texts[-1] == recital(30, "upper")

        slow, broken = site.mark("lower", "slow"), site.mark("upper", "broken")
        site.mark("lower", "broken")
        site.write(TIGHT, "swap_timeout = 0.3", a="lower")
        failing = pool.submit(reload, server, 409)
        server.wait_for(r"is loading \S+lower")
        late = server.http.post("/v1/completions", json={"prompt": [1]})
        assert late.status_code == 503 and "0.3 seconds" in late.json()["error"]["message"]
        slow.unlink()
        assert "could not be restored" in failing.result()
        broken.unlink()
        eventually(lambda: server.http.get("/ready").status_code == 200)
        assert says(server) == "ABC"


def test_a_model_that_fills_its_device_makes_room_for_another(site):
    site.mark("lower", "greedy")
    site.write(a="lower")
    with site.serve() as server, Traffic(server, model="a"):
        site.write(a="lower", b="upper")
        outcome = reload(server)
        assert (outcome["stopped"], len(outcome["started"]), says(server, "b")) == (["worker-0"], 2, "ABC")


def test_the_same_weights_take_an_answer_over_unless_their_context_is_too_short(site, pool):
    site.write(a="lower")
    with site.serve() as server:
        answer = Recital(server, ENDLESS)
        (site.folder / "lower" / "config.json").write_text("{ }")  # a rewritten file is a change too
        assert reload(server)["stopped"] == ["worker-0"]
        assert answer.is_reciting()

        site.write("max_context = 64", a="lower")
        shrinking = pool.submit(baton, "reload", "--url", server.url)
        server.wait_for("worker-1 is draining")
        assert answer.is_reciting() and says(server) == "abc"
        answer.close()
        assert f"The context of a shrank from {ENDLESS + 9} to 64 tokens." in shrinking.result().stdout
        assert [worker["max_context"] for worker in server.workers] == [64]


@pytest.mark.skipif(not psutil.POSIX, reason="needs signals")
def test_a_supervised_worker_gets_the_grace_time_of_the_latest_config(site):
    site.write("shutdown_timeout = 600", a="lower")
    with site.serve() as server:
        answer = Recital(server, ENDLESS)
        site.write("shutdown_timeout = 0.1", a="lower")
        assert reload(server)["settings"] == ["shutdown_timeout"]
        os.kill(server.workers[0]["pid"], signal.SIGTERM)
        eventually(lambda: server.workers[0]["restarts"])
        assert answer.is_reciting() and "tokens: it is draining" in server.log


def test_a_gateway_alone_reloads_its_list_of_workers_and_leaves_other_gateways_answers_alone(tmp_path):
    config = tmp_path / "baton.toml"
    with AlphabetWorker() as first, AlphabetWorker() as second, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        config.write_text(f"workers = ['{first.url}']\nworker_timeout = 2")
        with (
            Server("gateway", "--config", config) as server,
            Server("gateway", "--worker", first.url) as other,
            Traffic(server),
        ):
            answer, others = Recital(server, ENDLESS), Recital(other, ENDLESS)
            config.write_text(f"workers = ['127.0.0.1:{deaf.getsockname()[1]}']\napi_key = 'new'")
            assert "is not ready" in reload(server, 409)
            assert [worker["id"] for worker in server.workers] == [first.id]

            config.write_text(f"workers = ['{second.url}']")
            outcome = reload(server)
            assert (outcome["started"], outcome["stopped"]) == ([second.id], [first.id])
            assert answer.is_reciting() and others.is_reciting()
            eventually(lambda: first.health["stats"]["running"] == 1)
            assert other.metric("failovers_total") == 0
