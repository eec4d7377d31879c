"""A served folder changes under a running server."""

import os
import shutil
import signal

import pytest

from tests.support.fleets import AlphabetWorker, Recital
from tests.support.models import save_tiny
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow

CONTEXT = 32768  # an answer this long is still running when its worker is killed
DEBUG = {"BATON_LOG_LEVEL": "debug"}
PROMPT = [1, 20, 30]


def test_a_readme_changes_nothing_and_new_weights_wait_for_a_reload(tmp_path):
    def served():
        options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
        return server.post("/v1/completions", prompt=PROMPT, **options)["choices"][0]["text"]

    for seed, name in enumerate("ab"):
        save_tiny(tmp_path / name, seed=seed, max_position_embeddings=CONTEXT)
    with Server("serve", tmp_path / "a", "--devices", "cpu", "--dtype", "float32", env=DEBUG) as server:
        (first,), expected = server.workers, served()
        answer = Recital(server, CONTEXT - 16, ignore_eos=True)
        (tmp_path / "a" / "README.md").write_text("A model.")
        os.kill(first["pid"], signal.SIGKILL)
        eventually(lambda: [(each["restarts"], each["running"]) for each in server.workers] == [(1, 1)])
        answer.read()
        assert server.workers[0]["fingerprint"] == first["fingerprint"]

        shutil.copyfile(tmp_path / "b" / "model.safetensors", tmp_path / "a" / "model.safetensors")
        assert served() == expected
        server.post("/v1/chat/completions", messages=[{"role": "user", "content": "Hi"}], max_tokens=1)
        answer.close()
        assert server.http.post("/admin/reload").status_code == 200
        assert served() != expected and server.workers[0]["fingerprint"] != first["fingerprint"]
        server.wait_for(f"Freed the tokenizer of {first['fingerprint']}")  # which only its finalizer writes


def test_a_fingerprint_that_blocks_a_failover_is_logged_shown_and_named_in_the_error():
    with (
        AlphabetWorker("lower") as lower,
        AlphabetWorker("upper") as upper,
        Server("gateway", "--worker", lower.url, "--worker", upper.url, "--failover-timeout", 0.5) as server,
    ):
        server.wait_for_workers()
        answer = Recital(server, 10_000)
        assert answer.is_reciting("lower") and not any(each["warnings"] for each in server.workers)
        lower.process.kill()
        warning = f"{upper.id} can't go on with answers of the fingerprint lower, as its own is upper"
        with pytest.raises(AssertionError, match="no_worker") as failure:
            answer.finish()
        assert warning in str(failure.value) and warning in server.workers[1]["warnings"][0]
        assert server.log.count(warning) == 1
