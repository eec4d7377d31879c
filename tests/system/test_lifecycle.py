"""Starting, failing to start, swapping and stopping, with real models."""

import contextlib
import os
import re
import signal
import socket

import httpx
import openai
import psutil
import pytest

from tests.support.fleets import Traffic, Wrapped, unshare
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.servers import Process, Server, baton, eventually, gone

pytestmark = pytest.mark.slow

posix = pytest.mark.skipif(not psutil.POSIX, reason="needs signals")


def assert_refused(result, *words):
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr and result.stderr.count("Error:") == 1, result.stderr
    assert all(word in result.stderr.partition("Error:")[2] for word in words), result.stderr


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instrukt", "./no/such/folder"])
def test_a_wrong_model_name(model):
    assert_refused(baton("serve", model, "--devices", "cpu", "--port", 0), model)


def test_a_folder_without_a_model(tmp_path):
    assert_refused(baton("serve", tmp_path, "--devices", "cpu", "--port", 0), str(tmp_path))


@pytest.mark.parametrize("command", [["serve"], ["worker"], ["gateway", "--worker", "127.0.0.1:1"]])
def test_a_busy_port(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_refused(baton(*command, "--port", port), str(port), "--port")


@pytest.mark.parametrize("flag", [("--max-memory", "100KiB"), ("--kv-memory", "900TB")])
def test_too_little_memory(tiny, flag):
    assert_refused(baton("serve", tiny, "--devices", "cpu", "--port", 0, *flag), "memory", flag[0])


def test_a_worker_beyond_loopback_needs_a_secret():
    assert_refused(baton("worker", "--host", "0.0.0.0"), "BATON_WORKER_SECRET")


@posix
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT"])
def test_no_process_is_left_behind(tiny, name):
    with Server("serve", tiny, "--devices", "cpu,cpu", wait=False) as server:
        eventually(lambda: len([worker for worker in server.workers if worker["pid"]]) == 2)
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(getattr(signal, name))
        server.process.wait(60)
        eventually(lambda: all(map(gone, children)))
        assert len(children) == 2 and "Traceback" not in server.log


@posix
def test_the_only_worker_is_killed_again_and_again_and_then_frozen_as_its_gateway_dies(tiny):
    body = {"prompt": "the", "max_tokens": 500, "ignore_eos": True, "seed": 1}
    with Server("serve", tiny, "--devices", "cpu", "--dtype", "float32", "--failover-timeout", 300) as server:
        expected = server.post("/v1/completions", **body)["choices"][0]["text"]
        first = server.workers[0]["pid"]
        stream = server.stream("/v1/completions", **body)
        chunks = [next(stream)]
        os.kill(first, signal.SIGKILL)
        eventually(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.get("/health").status_code == 200
        os.kill(eventually(lambda: (pid := server.workers[0]["pid"]) != first and pid), signal.SIGKILL)

        assert "".join(chunk["choices"][0]["text"] for chunk in [*chunks, *stream]) == expected
        assert re.findall(r"Restarting it in (\S+) s", server.log) == ["0.5", "1"]

        worker = psutil.Process(server.workers[0]["pid"])
        if psutil.LINUX:
            worker.suspend()
        server.process.kill()
        eventually(lambda: gone(worker))


def test_a_reload_follows_a_link_to_new_weights_with_no_failed_request(tmp_path):
    prompt, link = random_prompt(9), tmp_path / "current"
    old, new = (greedy(save_tiny(tmp_path / str(seed), seed=seed), prompt, 12) for seed in (0, 1))
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    link.symlink_to(tmp_path / "0")
    with Server("serve", link, "--devices", "cpu", "--dtype", "float32", "--max-memory", "1GiB") as server:

        def text(ids):
            return server.post("/v1/completions", prompt=ids, max_tokens=0, echo=True)["choices"][0]["text"]

        expected = [text(prompt + ids).removeprefix(text(prompt)) for ids in (old, new)]
        with Traffic(server, **body) as traffic:
            link.unlink()
            link.symlink_to(tmp_path / "1")
            result = baton("reload", "--url", server.url)
        assert result.returncode == 0 and "worker-0 is draining to make room" in result.stderr, result.stderr
        assert list(dict.fromkeys(traffic.texts)) == expected


@pytest.mark.parametrize("command", [["worker", "--devices", "cpu"], ["gateway", "--worker", "127.0.0.1:1"]])
def test_sigterm_ends_process_1_of_a_container(tiny, command):
    under = unshare("--pid", "--kill-child", "--mount-proc")
    with Wrapped(under, "gateway", *command, "--port", 0, env={"BATON_MODEL": str(tiny)}) as container:
        container.wait_for("Worker ready|Listening on")
        (first,) = psutil.Process(container.process.pid).children()
        first.terminate()
        assert container.process.wait(60) == 0, container.log


def test_a_worker_alone_exits_when_a_step_outlasts_its_timeout(tiny):
    with Process("gateway", "worker", tiny, "--devices", "cpu", "--port", 0, "--step-timeout", 1e-6) as worker:
        url = "http://127.0.0.1:" + worker.wait_for(r"ready on port (\d+)\n")[1]
        assert httpx.get(f"{url}/health", trust_env=False).status_code == 200  # to be idle is not to be stuck
        with contextlib.suppress(httpx.HTTPError):
            httpx.post(f"{url}/generate", json={"prompt": [5], "max_tokens": 4000}, timeout=60, trust_env=False)
        assert worker.process.wait(60) == 1 and "longer than --step-timeout" in worker.log


def test_the_halves_apart_with_a_secret_and_a_key(tiny):
    secret = {"BATON_WORKER_SECRET": "between us\n"}
    with Process("gateway", "worker", tiny, "--devices", "cpu", "--name", "tiny", "--port", 0, env=secret) as worker:
        url = "http://127.0.0.1:" + worker.wait_for(r"ready on port (\d+)\n")[1]
        with Server("gateway", "--worker", url, wait=False) as stranger:
            eventually(lambda: "BATON_WORKER_SECRET" in (stranger.workers[0]["reason"] or ""))
            assert stranger.http.post("/v1/completions", json={"prompt": "a"}).json()["error"]["code"] == "no_worker"
        with Server("gateway", "--worker", url, env=secret | {"BATON_API_KEY": "sesame\n"}) as server:
            with pytest.raises(openai.AuthenticationError):
                server.client.completions.create(model="tiny", prompt="a")
            assert [server.http.get(path).status_code for path in ("/ready", "/status", "/metrics")] == [200, 401, 401]
            reply = server.client.with_options(api_key="sesame").completions.create(
                model="tiny", prompt="a", max_tokens=1
            )
            assert reply.usage.completion_tokens == 1
            assert "sesame" not in server.log


@pytest.mark.parametrize("name", ["BATON_API_KEY", "BATON_WORKER_SECRET"])
@pytest.mark.parametrize("value", ["", "sésame"])
def test_a_secret_that_cannot_be_sent_is_refused_without_being_shown(name, value):
    result = baton("gateway", "--worker", "127.0.0.1:1", "--port", 0, env={name: value})
    assert_refused(result, name)
    assert "same" not in result.stderr
