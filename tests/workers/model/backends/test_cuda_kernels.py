"""The fused layer, the experts, recurrence and the sampler, in Triton's interpreter on the simulated GPU."""

import itertools
import random
from unittest.mock import patch

import pytest
import torch

from tests.support import recurrence_cases
from tests.support.architectures import save
from tests.support.engines import request
from tests.support.models import random_prompt, save_tiny, with_rounded_weights
from tests.support.simulated_gpu import machine
from workers.checkpoint.quantized import INT4, INT8
from workers.engine.step import Span
from workers.model.backends.cuda.backend import CudaBackend
from workers.model.backends.plain.backend import NoKernel
from workers.model.experts import replace_stacks
from workers.model.quantized import QuantizedStack
from workers.model.runners.paged import PagedModel
from workers.model.runners.survey import survey
from workers.model.sampling.penalties import SampleRow
from workers.model.sampling.sampler import Sampler

pytest.importorskip("triton")

GPU = torch.device("cuda:0")
PROMPT = random_prompt(6)


def fuse(folder, dtype=torch.float32, context=512):
    """What the back end says, and the fused logits of a prompt and a decode step beside transformers' own."""
    from transformers import AutoModelForCausalLM

    machine.reset()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_kernels=False, attn_implementation="eager")
    with torch.no_grad():
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():  # by default these would do nothing
            parameter += 0.2 * torch.randn_like(parameter) * ("norm" in name or "bias" in name)
        expected = model(torch.tensor([PROMPT])).logits[0].float()
    model = model.to(GPU)
    backend, paged = CudaBackend(GPU), PagedModel.plain(model, GPU, survey(model, GPU), pages=1)
    if experts := backend.experts(model):
        model.set_experts_implementation(experts)
    try:
        forward, words = backend.fuse(model, paged.layers, context)
    except NoKernel as reason:
        return str(reason), None, None
    paged = PagedModel(model, GPU, paged.layers, forward, paged.caches)
    steps = (PROMPT[:5], [Span(0, 5, [1])], list(range(5))), (PROMPT[5:], [Span(5, 6, [1])], [0])
    return words, torch.cat([paged.logits(*step).float().cpu() for step in steps]), expected


@pytest.mark.parametrize("name", ["Llama", "Qwen2", "Qwen3", "Gemma 2", "Gemma 3", "Phi-3", "Qwen2-MoE", "gpt-oss"])
def test_fused_layers_give_transformers_logits(simulate, tmp_path, name):
    save(tmp_path, name)
    words, actual, expected = simulate(fuse, tmp_path)
    assert words == "fused layers"
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "config", "words"),
    [
        ("smollm3", {"no_rope_layers": [1, 0]}, "fused layers"),
        ("phi3", {"partial_rotary_factor": 0.5}, "fused layers"),
        ("llama", {"hidden_act": "relu", "attention_bias": True, "mlp_bias": True}, "fused layers"),
        ("granite", {"residual_multiplier": 0.9}, "its layers compute something else"),
        ("glm", {"head_dim": 16}, "its layers compute something else"),  # it rotates neighbours
        ("olmo", {"clip_qkv": 8.0}, "its layers compute something else"),
    ],
)
def test_a_layer_is_known_by_what_it_computes(simulate, tmp_path, model_type, config, words):
    save_tiny(tmp_path, model_type, **config)
    said, actual, expected = simulate(fuse, tmp_path)
    assert said == words
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_bfloat16_rounding_is_not_taken_for_another_layer(simulate, tmp_path):
    save(tmp_path, "Qwen3")
    words, actual, expected = simulate(fuse, tmp_path, torch.bfloat16)
    assert words == "fused layers" and (actual - expected).norm() < 0.05 * expected.norm()


def fuse_with_an_odd_layer(folder, scale_from):
    """The second layer's queries grow from some position on, as Ministral 3's do."""
    from transformers.models.llama import modeling_llama

    usual = modeling_llama.LlamaAttention.forward

    def forward(attention, hidden_states, position_embeddings, **others):
        if attention.layer_idx == 1:
            grown = 1 + 0.2 * (others["position_ids"] >= scale_from)[..., None]
            position_embeddings = tuple(each * grown for each in position_embeddings)
        return usual(attention, hidden_states, position_embeddings, **others)

    with patch.object(modeling_llama.LlamaAttention, "forward", forward):
        return fuse(folder)


@pytest.mark.parametrize("scale_from", [0, 500])
def test_a_layer_that_does_not_fit_keeps_its_own_code(simulate, tmp_path, scale_from):
    save_tiny(tmp_path)
    words, actual, expected = simulate(fuse_with_an_odd_layer, tmp_path, scale_from)
    assert words == "1 of 2 layers fused"
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def run_experts(folder, tokens, scheme=None):
    from transformers import AutoModelForCausalLM

    from workers.model.backends.cuda import experts

    machine.reset()
    model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, experts_implementation="eager")
    module = model.model.layers[0].mlp.experts.requires_grad_(False)
    torch.manual_seed(tokens)
    hidden, shares = torch.randn(tokens, 64), torch.rand(tokens, 2)
    chosen = (torch.rand(tokens, 4) + torch.tensor([0, 0.6, -9, 0])).topk(2).indices  # one is busy, and one idle
    expected = (with_rounded_weights(module, scheme) if scheme else module)(hidden, chosen, shares)
    if scheme:
        replace_stacks(module, lambda stack: QuantizedStack.rounded(stack, scheme, stack.device))
    assert experts.supports(module.to(GPU))
    return experts.forward(module, *(each.to(GPU) for each in (hidden, chosen, shares))).cpu(), expected


@pytest.mark.parametrize("tokens", [1, 2, 25, 70])  # a program for each pair; narrow tiles; wide ones
@pytest.mark.parametrize("name", ["Mixtral", "gpt-oss"])
def test_grouped_experts_match_transformers_loop(simulate, tmp_path, name, tokens):
    save(tmp_path, name)
    torch.testing.assert_close(*simulate(run_experts, tmp_path, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "scheme", "tokens"), [("Mixtral", INT8, 2), ("gpt-oss", INT4, 25)])
def test_quantised_experts_match_transformers_loop_on_their_values(simulate, tmp_path, name, scheme, tokens):
    save(tmp_path, name)
    torch.testing.assert_close(*simulate(run_experts, tmp_path, tokens, scheme), atol=1e-4, rtol=1e-4)


def sample_both(logits, steps):
    """Each step's tokens from the kernels, and from the plain sampler on the CPU."""
    from workers.model.backends.cuda.sampling import TritonSampler

    machine.reset()
    kernels, plain = TritonSampler(), Sampler()
    drawn = [kernels.sample(logits[: len(rows)].to(GPU), rows).tolist() for rows in steps]
    return drawn, [plain.sample(logits[: len(rows)].clone(), rows).tolist() for rows in steps]


CUT_OFFS = [
    {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    for temperature, top_k, top_p, min_p in [
        *itertools.product([0.7, 2], [0, 3, 50], [0.5, 0.95, 1], [0]),
        *[(0, 0, 1, 0), (1, 1, 1, 0), (1, 0, 0, 0), (2, 0, 1, 0.1), (2, 40, 0.9, 0.05), (2, 0, 1, 1)],
    ]
]


@pytest.mark.parametrize("kind", ["smooth", "tied", "masked"])
def test_the_sampler_draws_the_plain_ones_tokens(simulate, kind):
    logits = 2 * torch.randn(len(CUT_OFFS), 2500, generator=torch.Generator().manual_seed(0))
    if kind == "tied":
        logits = logits.round().bfloat16()
    if kind == "masked":
        logits[:, 300:2300] = -torch.inf
    rows = [
        SampleRow(request([1], 9, seed=(-1) ** slot * 7**slot, choice=slot % 3, **options), 40000 + slot, slot)
        for slot, options in enumerate(CUT_OFFS)
    ]
    drawn, expected = simulate(sample_both, logits, [rows])
    assert drawn == expected and len(set(*drawn)) > len(rows) // 2


def test_the_samplers_penalties_follow_an_answer_on_the_device(simulate):
    logits = torch.randn(300, generator=torch.Generator().manual_seed(1)).expand(3, -1).clone()
    prompt = logits[0].topk(3).indices.tolist()
    asked = request(prompt, 99, repetition_penalty=1.4, frequency_penalty=0.3, presence_penalty=2, logit_bias={7: 1})
    steps = [[SampleRow(asked, 3 + at, 2, () if at else prompt, kept=True)] for at in range(6)]
    drafts = logits[0].topk(12).indices[-5:].tolist()
    steps.append([SampleRow(asked, 9 + 2 * at, 2, (), drafts[: 2 * at]) for at in range(3)])
    drawn, expected = simulate(sample_both, logits, steps)
    assert drawn == expected and len({tokens[0] for tokens in drawn}) == len(steps)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_a_broken_row_stays_in_bounds(simulate, fault):
    logits = torch.randn(4, 300)
    logits[:2, -1:] = logits[2:] = fault
    options = random.Random(0).sample(CUT_OFFS, 4)
    (drawn,), _ = simulate(
        sample_both, logits, [[SampleRow(request([1], 9, **each), 1, at) for at, each in enumerate(options)]]
    )
    assert set(drawn) <= set(range(300))


def recur(name, *sizes):
    from workers.model.backends.cuda.recurrence import TritonRecurrence

    machine.reset()
    result = getattr(recurrence_cases, name)(TritonRecurrence(), *sizes, length=3, device=GPU)
    assert machine.faults == [] and machine.launches[f"triton {name}"]
    return result


@pytest.mark.parametrize(
    "case",
    [
        ("convolve", 130, 4, True),
        ("convolve", 24, 3, False),
        ("convolve", 16, 2, True),
        ("scan", 96, 40, True),
        ("scan", 16, 8, False),
    ],
    ids=str,
)
def test_recurrence_matches_transformers(simulate, case):
    recurrence_cases.check(simulate(recur, *case))
