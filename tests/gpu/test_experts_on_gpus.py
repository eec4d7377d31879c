"""A mixture of experts at Qwen3-30B-A3B's widths, in CUDA graphs, against transformers' loop over the experts."""

from unittest.mock import patch

import pytest
import torch

from tests.gpu import wide_models as wide
from tests.gpu.machine import REHEARSAL, sized

pytestmark = pytest.mark.gpu

EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
WIDTHS = sized(
    {"moe_intermediate_size": 768, "num_attention_heads": 32, "num_key_value_heads": 4}, {"moe_intermediate_size": 32}
)


def test_captured_experts_give_the_logprobs_of_transformers(tmp_path, record_property):
    folder, answers = wide.save_wide(tmp_path, "qwen3-1.7b", **EXPERTS, **WIDTHS), []
    engine = wide.start_wide(folder)
    for rows in (1, 5, sized(40, 12)):  # few rows and many may take different kernels
        prompts = [wide.wide_prompt(20 + 3 * row, seed=100 * rows + row) for row in range(rows)]
        with patch.object(
            torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
        ) as spy:
            answers += wide.generate(engine, prompts, 24)
        assert REHEARSAL or spy.call_count >= 20, f"{spy.call_count} steps of {rows} rows replayed a graph"
    wide.assert_greedy(answers)
    record_property("logprob error", wide.assert_logprobs_match(tmp_path, answers))
