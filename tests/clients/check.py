"""Other people's clients against a real server. Too large for the default run: `pytest tests/clients/check.py`.

They are installed into an environment of their own, in build/clients or $CLIENTS_DIR.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import program
from tests.support.servers import ROOT, Server
from tests.support.tokenizers import SMOL

pytestmark = pytest.mark.timeout(3600)

HERE = Path(__file__).parent
HOME = Path(os.environ.get("CLIENTS_DIR", ROOT / "build/clients")).resolve()
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
}


def run(*command, cwd=HERE, env=None):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=inherited | NO_TELEMETRY | (env or {}), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    print(done.stdout[-2000:])


@pytest.fixture(scope="module")
def programs():
    if not (HOME / "venv").exists():
        run(sys.executable, "-m", "venv", HOME / "venv")
    run(HOME / "venv/bin/pip", "install", "--quiet", "--requirement", "requirements.txt")
    return HOME / "venv/bin"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "baton.toml"
    tables = f"[[models]]\nmodel = '{SMOL}'\nmax_context = 2048\n[[models]]\nmodel = '{EMBEDDER}'\n"
    config.write_text(f"devices = 'cpu'\ndtype = 'float32'\n{tables}", encoding="utf-8")
    with Server("serve", "--config", config) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def address(server):
    """All that an application has to change."""
    return {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "none", "MODEL": SMOL, "EMBEDDER": EMBEDDER}


def test_the_node_sdk(address):
    HOME.mkdir(parents=True, exist_ok=True)
    for name in ("package.json", "node_sdk.js"):
        shutil.copy(HERE / name, HOME)
    run(program("npm"), "install", "--no-audit", "--no-fund", "--no-update-notifier", cwd=HOME)
    run(program("node"), "node_sdk.js", cwd=HOME, env=address)


@pytest.mark.parametrize("script", ["langchain_tools.py", "agents_loop.py"])
def test_an_agent_framework(programs, address, script):
    run(programs / "python", script, env=address)


def test_lm_eval_scores_as_with_its_hf_back_end(programs, server, tmp_path):
    def evaluate(back_end, arguments):
        folder = tmp_path / back_end
        options = ["--model", back_end, "--model_args", arguments, "--batch_size", 4, "--device", "cpu"]
        tasks = ["--tasks", "facts_choice,facts_generate,facts_perplexity", "--include_path", "task"]
        run(programs / "lm_eval", *options, *tasks, "--log_samples", "--output_path", folder)
        (summary,) = folder.rglob("results_*.json")
        results = json.loads(summary.read_text())["results"]
        scores = {
            (task, name): value
            for task in results
            for name, value in results[task].items()
            if name.endswith(",none") and "stderr" not in name
        }

        def answers(task):
            (samples,) = folder.rglob(f"samples_{task}_*.jsonl")
            return [each for line in samples.read_text().splitlines() for each in json.loads(line)["filtered_resps"]]

        return scores, [float(logprob) for logprob, _ in answers("facts_choice")], answers("facts_generate")

    ours = evaluate("local-completions", f"model={SMOL},base_url={server.url}/v1/completions,tokenizer_backend=remote")
    scores, logprobs, texts = evaluate("hf", f"pretrained={SMOL},dtype=float32")
    assert scores["facts_choice", "acc,none"] > 0 and scores["facts_generate", "exact_match,none"] > 0
    assert ours[2] == texts
    assert ours[1] == pytest.approx(logprobs, abs=1e-3)
    assert ours[0] == pytest.approx(scores, rel=1e-4)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm(programs, server, tmp_path, route):
    run(
        *(programs / "guidellm", "run", "--disable-progress"),
        *("--backend", f"kind=openai_http,target={server.url},model={SMOL},request_format={route}"),
        *("--profile", "kind=concurrent,streams=3", "--constraint", "kind=max_requests,count=6"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
        *("--output", "kind=json,path=report.json"),
        cwd=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert not benchmark["requests"]["errored"]
    assert [each["output_tokens"] for each in benchmark["requests"]["successful"]] == [16] * 6
    assert benchmark["metrics"]["time_to_first_token_ms"]["successful"]["mean"] > 0
