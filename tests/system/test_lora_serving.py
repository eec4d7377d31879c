"""`--lora` through real servers: names, keys, reloads under streams, sleep and failover, against PEFT's answers."""

import os
import shutil
import signal

import pytest
import yaml

from tests.support.fleets import Recital
from tests.support.loras import save_lora
from tests.support.models import greedy, save_tiny
from tests.support.servers import Process, Server, baton, eventually

pytestmark = pytest.mark.slow

PROMPT, LONG = list(range(40, 80)), 3000
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True}
KEYS = """
admin_key = "admin-secret"
[[keys]]
name = "all"
key = "all-secret"
[[keys]]
name = "team"
key = "team-secret"
models = ["a"]
[[keys]]
name = "plain"
key = "plain-secret"
models = ["base"]
"""


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    """A folder with a base and three adapters, and the tokens that transformers or PEFT answers with for each."""
    folder = tmp_path_factory.mktemp("loras")
    base = save_tiny(folder / "base", max_position_embeddings=4096)
    models = {"base": base} | {name: save_lora(base, folder / name, seed) for seed, name in enumerate("abc")}
    save_lora(save_tiny(folder / "other", hidden_size=32), folder / "misfit")
    expected = {name: greedy(model, PROMPT, 8) for name, model in models.items()}
    assert len(set(map(tuple, expected.values()))) == 4
    return folder, expected


def configure(path, folder, *lines, **adapters):
    table = ", ".join(f"{name} = '{folder / source}'" for name, source in adapters.items())
    head = f"model = '{folder / 'base'}'\nname = 'base'\ndtype = 'float32'\nkv_memory = '8MiB'\nlora = {{{table}}}"
    path.write_text("\n".join([head, *lines]))
    return path


def bearer(key):
    return {"authorization": f"Bearer {key}-secret"}


def text(server, model, count=8):
    reply = server.post("/v1/completions", model=model, max_tokens=count, **GREEDY)
    assert model in (None, reply["model"])
    return reply["choices"][0]["text"]


def gives(server, model, ids):
    """Whether these tokens are the greedy answer, which the logprobs show whatever they decode to."""
    body = {"prompt": PROMPT + ids, "max_tokens": 0, "echo": True, "logprobs": 1}
    logprobs = server.post("/v1/completions", model=model, **body)["choices"][0]["logprobs"]
    pairs = zip(logprobs["token_logprobs"][-len(ids) :], logprobs["top_logprobs"][-len(ids) :], strict=True)
    return all(own >= max(top.values()) for own, top in pairs)


def fingerprint(server, model):
    return server.post("/v1/completions", model=model, max_tokens=1, **GREEDY)["system_fingerprint"]


def listed(server, **options):
    return {each["id"]: each["parent"] for each in server.http.get("/v1/models", **options).json()["data"]}


def reload(server, status=200):
    response = server.http.post(
        "/admin/reload", headers=bearer("admin") if "authorization" in server.http.headers else {}
    )
    assert response.status_code == status, response.text
    return response.json() if status == 200 else response.json()["error"]["message"]


def test_names_keys_metrics_and_reloads(loras, tmp_path):
    folder, expected = loras
    shutil.copytree(folder / "b", own := tmp_path / "own")
    config = configure(tmp_path / "baton.toml", folder, "devices = 'cpu'", KEYS, a="a", b=own)
    with Server("serve", "--config", config, fork_workers=True) as server:
        server.http.headers.update(bearer("all"))
        assert listed(server) == {"base": None, "a": "base", "b": "base"}
        assert all(gives(server, name, expected[name]) for name in ("base", "a", "b"))
        assert not gives(server, "a", expected["b"]) and text(server, None) == text(server, "base")
        before = server.metric("request_success_total", model_name="a")
        streams = {name: Recital(server, LONG, model=name, **GREEDY) for name in "ab"}  # which share their steps
        whole = {name: stream.finish() for name, stream in streams.items()}
        assert server.metric("request_success_total", model_name="a") == before + 1

        assert listed(server, headers=bearer("team")) == {"a": "base"}
        assert listed(server, headers=bearer("plain")) == {"base": None}
        for key, model, served in (
            ("team", None, "a"),
            ("team", "b", None),
            ("team", "base", None),
            ("plain", "a", None),
        ):
            reply = server.http.post("/v1/completions", json={"model": model, "prompt": [5]}, headers=bearer(key))
            assert (reply.status_code, reply.json().get("model")) == (200 if served else 404, served)
        (row,) = server.http.get("/v1/usage", headers=bearer("team")).json()["rows"]
        assert (row["key"], row["model"], row["requests"]) == ("team", "a", 1)
        marks = {name: fingerprint(server, name) for name in ("base", "a", "b")}
        assert len(set(marks.values())) == 3
        (seen,) = server.http.get("/status", headers=bearer("team")).json()["workers"]
        assert [each["name"] for each in seen["adapters"]] == ["a"]

        configure(config, folder, "devices = 'cpu'", KEYS, a="c", bad="misfit")
        assert "bad does not fit" in reload(server, 409)
        assert list(listed(server)) == ["base", "a", "b"] and gives(server, "a", expected["a"])

        # While both stream, drop one, write over the other's files, and add a third.
        streams = {name: Recital(server, LONG, model=name, **GREEDY) for name in "ab"}
        shutil.copytree(folder / "c", own, dirs_exist_ok=True)
        configure(config, folder, "devices = 'cpu'", KEYS, b=own, new="b")
        outcome = reload(server)
        assert all(len(streams[name].text) < len(whole[name]) for name in "ab"), "they ended too soon to show anything"
        assert (outcome["adapters"], outcome["started"], outcome["stopped"]) == (["a", "b", "new"], [], [])
        assert list(listed(server)) == ["base", "b", "new"]
        assert gives(server, "b", expected["c"]) and gives(server, "new", expected["b"])
        assert fingerprint(server, "b") != marks["b"] == fingerprint(server, "new")
        assert {name: stream.finish() for name, stream in streams.items()} == whole
        server.wait_for(f"lets go of the adapter from {folder / 'a'}")
        assert "adapters" not in reload(server)

        (worker,) = server.workers
        assert (worker["pid"], worker["restarts"]) == (seen["pid"], 0)
        os.kill(worker["pid"], signal.SIGKILL)
        eventually(lambda: server.workers[0]["restarts"])
        assert gives(server, "b", expected["c"]) and list(listed(server)) == ["base", "b", "new"]


def test_an_answer_fails_over_to_a_replica_even_after_its_adapter_is_dropped(loras, tmp_path):
    folder, _ = loras
    config = configure(tmp_path / "baton.toml", folder, "devices = 'cpu,cpu'", a="a")
    with Server("serve", "--config", config, fork_workers=True) as server:
        server.wait_for_workers()
        whole, stream = text(server, "a", LONG), Recital(server, LONG, model="a", **GREEDY)
        configure(config, folder, "devices = 'cpu,cpu'")
        assert reload(server)["adapters"] == ["a"]
        os.kill(next(worker["pid"] for worker in server.workers if worker["running"]), signal.SIGKILL)
        assert stream.finish() == whole and server.metric("failovers_total", model_name="a") == 1


def test_a_sleeping_model_takes_its_first_adapter_and_drops_one_whose_files_have_gone(loras, tmp_path):
    folder, expected = loras
    shutil.copytree(folder / "b", own := tmp_path / "own")
    lines = "devices = 'cpu'", "idle_timeout = 0.3", "swap_timeout = 30"
    with Server("serve", "--config", config := configure(tmp_path / "baton.toml", folder, *lines)) as server:
        eventually(lambda: server.workers[0]["state"] == "sleeping")
        configure(config, folder, *lines, a="a", b=own)
        assert reload(server)["started"] == []
        eventually(lambda: server.workers[0]["state"] == "sleeping")
        assert "b" in listed(server) and gives(server, "b", expected["b"])

        eventually(lambda: server.workers[0]["state"] == "sleeping")
        shutil.rmtree(own)
        configure(config, folder, *lines, a="a")
        assert reload(server)["adapters"] == ["b"]
        assert list(listed(server)) == ["base", "a"] and gives(server, "a", expected["a"])


def test_a_worker_whose_adapter_has_other_weights_is_no_replica(loras):
    folder, _ = loras

    def worker(source):
        flags = "--name=base", "--devices=cpu", "--dtype=float32", "--kv-memory=8MiB", "--port=0"
        return Process("gateway", "worker", folder / "base", *flags, f"--lora=a={folder / source}")

    with worker("a") as first, worker("b") as second:
        urls = [f"http://127.0.0.1:{each.wait_for('ready on port ([0-9]+)')[1]}" for each in (first, second)]
        with Server("gateway", *(f"--worker={url}" for url in urls), "--failover-timeout=1") as server:
            server.wait_for_workers()
            assert server.http.post(f"{urls[0]}/adapters", json={}).status_code == 404  # only for a supervisor
            stream = Recital(server, LONG, model="a", **GREEDY)
            os.kill(next(worker["pid"] for worker in server.workers if worker["running"]), signal.SIGKILL)
            with pytest.raises(AssertionError, match="lacks this answer's adapter"):
                stream.finish()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--lora=folder"], "NAME=PATH"),
        (["--lora=a="], "a name and a path"),
        (["--lora=a=x", "--lora=a=y"], "used twice"),
        (["--lora=a=x", "--name=a"], "used twice"),
    ],
)
def test_bad_flags_are_explained(flags, words):
    done = baton("compose", "--gpus=0", *flags)
    assert done.returncode and words in done.stderr


def test_compose_mounts_each_adapter(loras):
    folder, _ = loras
    done = baton("compose", "--gpus=0", env={"BATON_LORA": f"a={folder / 'a'}, team/b=org/adapter"})
    worker = yaml.safe_load(done.stdout)["services"]["worker-cpu"]
    assert '--lora={"a": "/files/lora-0", "team/b": "org/adapter"}' in worker["command"]
    mounts = {each["target"]: each["source"] for each in worker["volumes"] if isinstance(each, dict)}
    assert mounts["/files/lora-0"] == str(folder / "a")
