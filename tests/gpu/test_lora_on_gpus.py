"""Adapters of several ranks in one batch at real widths, in CUDA graphs, against each one merged by PEFT."""

from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.gpu import wide_models as wide
from tests.gpu.machine import DEVICE, REHEARSAL, assert_tuned
from tests.support.engines import request, start_service
from tests.support.loras import answers, save_lora
from workers.checkpoint.lora import read_lora

pytestmark = pytest.mark.gpu

ADAPTERS = {"narrow": {"r": 8, "target_modules": ["q_proj", "v_proj"]}, "wide": {"r": 64, "lora_alpha": 64}}


def test_captured_adapters_give_the_logprobs_of_peft(tmp_path, record_property):
    wide.save_wide(base := tmp_path / "base", "qwen3-1.7b")
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for name, config in ADAPTERS.items():
        save_lora(model, tmp_path / name, **config).merge_and_unload().save_pretrained(tmp_path / f"{name}-merged")
    service = start_service(base, devices=DEVICE, lora={"narrow": str(tmp_path / "narrow")}, **wide.SETTINGS)
    assert_tuned(service.handshake.deployment.model_dump())
    added = service.adapters.add(read_lora("wide", tmp_path / "wide"))  # as in a reload, which captures again
    assert not any("graphs" in warning for warning in added.warnings), added.warnings

    digests = {"base": "", "narrow-merged": service.handshake.adapters["narrow"].digest, "wide-merged": added.digest}
    names = list(digests) * 4
    asked = [
        request(wide.wide_prompt(20 + 3 * row, row), 24, logprobs=wide.TOP, adapter=digests[name])
        for row, name in enumerate(names)
    ]
    with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay) as spy:
        events = answers(service, *asked)
    assert REHEARSAL or spy.call_count >= 20, f"{spy.call_count} steps replayed a graph"
    for folder in digests:
        own = [
            wide.Answer(each.prompt, event["ids"], [top for _, top in event["logprobs"]])
            for name, each, event in zip(names, asked, events, strict=True)
            if name == folder
        ]
        record_property(f"logprob error, {folder}", wide.assert_logprobs_match(tmp_path / folder, own))
