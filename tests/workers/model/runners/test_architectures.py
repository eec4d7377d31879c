"""Every tested architecture, loaded as a worker loads it, against `generate()`."""

import re
from pathlib import Path

import pytest

from tests.support.architectures import ARCHITECTURES, PAGED, save
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt

pytestmark = pytest.mark.slow

# With the answers, these end before, across and well past the tiny windows and LongRoPE's switch.
PROMPTS = [random_prompt(length, seed) for seed, length in enumerate((1, 17, 17, 27, 70))]
ANSWER = 12
FUSED = {"Llama", "Llama with dynamic RoPE", "Mistral", "Mixtral", "Qwen2", "Qwen2-MoE", "Qwen3", "Qwen3-MoE"}
FUSED |= {"Qwen3.5", "Gemma 2", "Gemma 3", "Gemma 3 with vision", "LLaVA", "Phi-3", "GLM", "GLM-4", "Granite", "OLMo 2"}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def saved(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("architecture")
    model = save(folder, name)
    # The toy's cache has the older name, which generate() doesn't pass on.
    expected = [greedy(model, prompt, ANSWER, use_cache=name != "Remote code") for prompt in PROMPTS]
    assert len({token for ids in expected for token in ids}) > 2 * len(PROMPTS), "too dull a model to show a fault"
    return name, folder, expected


@pytest.mark.parametrize("eager", [False, True])
def test_greedy_tokens_in_a_mixed_batch_with_chunked_prefill(saved, eager):
    name, folder, expected = saved
    service = start_service(folder, step_tokens=20, eager=eager, trust_remote_code=name == "Remote code")
    deployment = service.handshake.deployment
    assert deployment.runner == ARCHITECTURES[name].runner, deployment.runner_reason
    assert (deployment.execution == "compiled") == (name in FUSED and not eager), deployment.execution_reason
    assert not any("start-up check" in warning for warning in deployment.warnings)
    assert re.search(ARCHITECTURES[name].reason, deployment.runner_reason)
    assert [event["ids"] for event in run(service.engine, *(request(each, ANSWER) for each in PROMPTS))] == expected
    assert service.engine.stats.kv_usage == 0


def test_the_docs_list_exactly_these():
    page = (Path(__file__).parents[4] / "docs" / "models.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(paged|per-sequence)` \| ([^|]+) \|", page, re.MULTILINE)
    listed = {name: runner for runner, names in rows for name in names.split(", ")}
    assert listed == {name: each.runner for name, each in ARCHITECTURES.items()}
    assert len({each.model_type for each in ARCHITECTURES.values() if each.runner == PAGED}) >= 14
