"""The real start-up and steps on simulated GPUs, where transformers takes its CUDA paths too."""

import json
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import pytest
import torch

from tests.support.architectures import save
from tests.support.encoders import save_encoder
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.servers import ROOT
from tests.support.simulated_gpu import machine
from tests.support.vision import Seeing
from workers.common.errors import StartupError
from workers.engine.sequence import Sequence
from workers.protocol.messages import InferRequest, Input

pytest.importorskip("triton")

SMALL = {"max_batch": 4, "step_tokens": 32, "kv_memory": 2**20, "max_context": 48, "speculate": False}
HOLLOW = {"hollow_from": 2**14}  # the rules are checked, and the weights' products are not computed
EVERY_OPTION = {"top_p": 0.9, "min_p": 0.01, "logit_bias": {5: 2.0}, "min_tokens": 4, "stop_ids": [2], "logprobs": 2}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": 0.3}
REQUESTS = [
    request(random_prompt(34), 8),
    request(random_prompt(3), 4, 0.8, seed=1, **EVERY_OPTION, **PENALTIES),
    request(random_prompt(5), 6, 0.6, seed=2, top_p=0.95, top_k=20),
]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, tie_word_embeddings=True)


@dataclass
class Report:
    faults: list[str]  # wrong devices and calls to the hub, from start-up on
    syncs: list[str] = ()  # in the steps
    events: list[dict] = ()
    deployment: Any = None
    replayed: Any = None
    launches: Any = None

    def check(self):
        assert self.faults == []
        assert self.deployment is not None and list(self.syncs) == []


def serve(folder, devices="cuda:0", gpu=None, plant=None, **settings):
    machine.reset(gpus=devices.count("cuda"), **gpu or {})
    with plant() if plant else nullcontext():
        try:
            service = start_service(folder, devices=devices, **SMALL | settings)
        except (StartupError, RuntimeError) as error:
            return Report([*machine.faults, str(error)])
        machine.clear_counts()
        events = run(service.engine, *REQUESTS)
    return Report(
        machine.faults, machine.syncs, events, service.handshake.deployment, machine.replayed, machine.launches
    )


@pytest.mark.parametrize("devices", ["cuda:0", "cuda:0+cuda:1"])
def test_the_tuned_path_keeps_the_rules_and_gives_the_right_tokens(simulate, llama, devices):
    folder, model = llama
    report = simulate(serve, folder, devices)
    report.check()
    deployment = report.deployment
    assert (deployment.runner, deployment.execution, deployment.warnings) == ("paged", "captured", [])
    assert deployment.execution_reason == "Triton attention; fused layers; steps are CUDA graphs"
    assert [share.device for share in deployment.placement] == devices.split("+")
    assert report.replayed["mm"] and not report.launches["mm"], "a step, perhaps a prompt's, ran outside a graph"
    assert report.launches["triton draw"] and not report.launches["sort"]
    assert report.events[0]["ids"] == greedy(model, REQUESTS[0].prompt, 8)
    on_cpu = run(start_service(folder, **SMALL).engine, *REQUESTS)
    assert [event["ids"] for event in report.events] == [event["ids"] for event in on_cpu]


def test_a_cache_in_8_bits_is_fused_and_captured(simulate, llama):
    report = simulate(serve, llama[0], kv_dtype="int8", max_batch=2, step_tokens=8)
    report.check()
    assert report.deployment.execution_reason == "Triton attention; fused layers; steps are CUDA graphs"
    on_cpu = run(start_service(llama[0], **SMALL, kv_dtype="int8").engine, *REQUESTS)
    assert [event["ids"] for event in report.events] == [event["ids"] for event in on_cpu]


@pytest.mark.slow
def test_pages_go_to_disk_and_back_with_no_wait_for_the_device(simulate, llama, tmp_path):
    folder, model = llama
    for cached in (0, 32):
        report = simulate(serve, folder, "cuda:0+cuda:1", kv_dir=str(tmp_path), max_batch=2, step_tokens=8)
        report.check()
        assert report.events[0]["cached_tokens"] == cached
        assert report.events[0]["ids"] == greedy(model, REQUESTS[0].prompt, 8)


def test_latent_attention_is_captured(simulate, tmp_path):
    save(tmp_path, "DeepSeek-V3")
    report = simulate(serve, tmp_path, gpu={"hollow_from": 2**10}, dtype="bfloat16")
    report.check()
    assert (report.deployment.execution, report.deployment.warnings) == ("captured", [])


def test_a_hybrid_is_captured_and_gives_the_right_tokens(simulate, tmp_path):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_key_value_heads": 1}  # for the interpreter
    model = save(tmp_path, "Qwen3-Next", **heads, mlp_only_layers=[0, 1])
    report = simulate(serve, tmp_path)
    report.check()
    assert (report.deployment.execution, report.deployment.warnings) == ("captured", [])
    assert report.replayed["triton scan"] and not report.launches["triton scan"]
    assert report.events[0]["ids"] == greedy(model, REQUESTS[0].prompt, 8)


def test_graphs_read_each_pool_through_its_own_pages(simulate, tmp_path):
    model = save(tmp_path, "Gemma 3", sliding_window=4, num_key_value_heads=1)
    report = simulate(serve, tmp_path, step_tokens=8, max_context=64, max_batch=2)
    report.check()
    assert (report.deployment.execution, report.deployment.warnings) == ("captured", [])
    assert report.deployment.kv_tokens * 256 > report.deployment.kv_bytes, "it has one pool"
    assert report.events[0]["ids"] == greedy(model, REQUESTS[0].prompt, 8)


def see(folder, asked):
    machine.reset()
    service = start_service(folder, devices="cuda:0", **SMALL)
    machine.clear_counts()
    (event,) = run(service.engine, asked)
    return Report(machine.faults, [], [event], service.handshake.deployment, machine.replayed)


def test_an_image_keeps_to_its_device_and_its_answer_is_captured(simulate, tmp_path):
    """A tower reads its sizes back, so only the other rules hold here."""
    asked, expected = Seeing(tmp_path, "qwen3_vl").ask(0, "?")
    report = simulate(see, tmp_path, asked)
    report.check()
    assert (report.deployment.execution, report.deployment.warnings) == ("captured", [])
    assert report.events[0]["ids"] == expected and report.replayed["mm"]


def test_shared_keys_follow_their_layers_to_another_gpu(simulate, tmp_path):
    model = save(tmp_path, "Gemma 4")
    report = simulate(serve, tmp_path, "cuda:0+cuda:1", eager=True)
    report.check()
    assert report.deployment.device_map["model.embed_tokens_per_layer"] == "cuda:0"  # or no graph could hold a step
    assert report.events[0]["ids"] == greedy(model, REQUESTS[0].prompt, 8)


def test_plain_attention_keeps_the_rules(simulate, llama):
    report = simulate(serve, llama[0], gpu={"capability": (7, 5)})
    report.check()
    assert "from sm_80 on" in report.deployment.warnings[0]
    assert report.events[0]["ids"] == greedy(llama[1], REQUESTS[0].prompt, 8)


@pytest.mark.parametrize(("name", "devices"), [("Jamba", "cuda:0"), ("T5", "cuda:0+cuda:1")])
def test_the_per_sequence_runner_keeps_to_its_devices(simulate, tmp_path, name, devices):
    """transformers' own masks read back, so only the other rules hold here."""
    save(tmp_path, name)
    report = simulate(serve, tmp_path, devices, gpu=HOLLOW)
    assert report.faults == [] and report.deployment.runner == "per-sequence"
    assert [len(event["ids"]) for event in report.events] == [8, 4, 6]


def embed(folder, devices):
    machine.reset(gpus=2)
    service = start_service(folder, devices=devices, task="embed")
    reply = service.engine.submit(InferRequest(inputs=[Input(ids=[2, 9, 3]), Input(ids=[2, 7, 8, 9, 3])]))
    while service.engine.step():
        pass
    return machine.faults, reply.result().outputs, torch.backends.cuda.cudnn_sdp_enabled()


def test_an_encoder_keeps_to_its_devices_and_away_from_cudnn(simulate, tmp_path):
    save_encoder(tmp_path)
    (faults, one, cudnn), (more, two, _) = (simulate(embed, tmp_path, each) for each in ("cuda:0", "cuda:0+cuda:1"))
    assert (faults, more, cudnn) == ([], [], False)
    assert len(one) == 2 and one == two


def test_a_mixture_is_captured_with_no_read_back_from_sm_80_on(simulate, tmp_path):
    save(tmp_path, "Qwen3-MoE")
    report = simulate(serve, tmp_path, gpu=HOLLOW | {"capability": (8, 0)}, dtype="bfloat16")
    report.check()
    assert (report.deployment.execution, report.deployment.warnings) == ("captured", [])
    assert report.replayed["triton grouped_product"] and not report.launches["triton grouped_product"]


def transformers_experts():
    """As for ready-quantised ones."""
    from workers.model.backends.cuda.backend import CudaBackend

    return patch.object(CudaBackend, "experts", lambda backend, model: None)


@pytest.mark.parametrize(("capability", "grouped"), [((9, 0), True), ((8, 0), False)])
def test_other_experts_take_torchs_grouped_product_where_it_can_be_captured(simulate, tmp_path, capability, grouped):
    save(tmp_path, "Qwen3-MoE")
    gpu = HOLLOW | {"capability": capability}
    report = simulate(serve, tmp_path, gpu=gpu, dtype="bfloat16", plant=transformers_experts)
    assert report.faults == [] and (report.deployment.execution, report.deployment.warnings) == ("captured", [])
    assert report.replayed and bool(report.replayed["_grouped_mm"]) == grouped
    assert report.syncs == [] or not grouped


def test_a_config_that_names_a_hub_kernel_loads_without_it(simulate, tmp_path):
    save_tiny(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"attn_implementation": "flash_attention_2"}))
    simulate(serve, tmp_path, gpu=HOLLOW, dtype="bfloat16").check()


def in_every_norm(fault):
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    usual = LlamaRMSNorm.forward
    return patch.object(LlamaRMSNorm, "forward", lambda norm, hidden: usual(norm, fault(hidden)))


def read_back_at_two_rows():
    return in_every_norm(lambda hidden: hidden + 0 * hidden.max().item() if hidden.shape[1:2] == (2,) else hidden)


def test_a_size_that_cannot_be_captured_loses_only_itself(simulate, llama):
    report = simulate(serve, llama[0], gpu=HOLLOW, plant=read_back_at_two_rows)
    assert report.deployment.execution == "captured" and report.replayed
    (warning,) = report.deployment.warnings
    assert "without CUDA graphs at 2 rows" in warning and "synchronizing" in warning


def stray_tensor():
    return in_every_norm(lambda hidden: hidden + torch.zeros(hidden.shape[-1]))


def stray_triton_launch():
    return patch.object(torch.cuda, "device_of", lambda tensor: torch.cuda.device(0))


def read_back():
    from workers.model.sampling.sampler import Sampler

    return patch.object(Sampler, "bias", lambda sampler, logits, rows: logits + 0 * logits.max().item())


def hub_kernels():
    from transformers import PreTrainedModel

    usual = PreTrainedModel.set_use_kernels
    return patch.object(PreTrainedModel, "set_use_kernels", lambda model, _, *rest: usual(model, True, *rest))


@pytest.mark.parametrize(
    ("plant", "words"),
    [
        (stray_tensor, "wrong device: aten.add.Tensor got tensors on cpu and cuda:0"),
        (stray_triton_launch, "wrong device: Triton launches on cuda:0"),
        (read_back, "_local_scalar_dense"),
        (hub_kernels, "call to the hub"),
    ],
)
def test_a_planted_fault_fails_the_check(simulate, llama, plant, words):
    report = simulate(serve, llama[0], "cuda:0+cuda:1", gpu=HOLLOW, plant=plant)
    assert words in (report.faults or report.syncs)[0]
    with pytest.raises(AssertionError):
        report.check()


class Watched(list):
    """Counts the items that are read or copied."""

    read = 0

    def __getitem__(self, index):
        Watched.read += len(range(len(self))[index]) if isinstance(index, slice) else 1
        return super().__getitem__(index)

    def __iter__(self):
        Watched.read += len(self)
        return super().__iter__()

    def __add__(self, other):
        return [*self, *other]


def host_work(folder, devices, runner, lengths):
    """For each length of context: the bytes uploaded, and the tokens and pages read, in a few decode steps."""
    machine.reset(gpus=2, **HOLLOW)
    engine = start_service(folder, devices=devices, runner=runner, **SMALL | {"max_context": 512, "kv_memory": 2**22})
    engine, work = engine.engine, []
    for length in lengths:
        sequences = [Sequence(request(random_prompt(length, seed), 99, 0.7, **PENALTIES)) for seed in range(2)]
        for sequence in sequences:
            engine.submit(sequence)
        while min(sequence.generated for sequence in sequences) < 2:
            engine.step()
        for sequence in sequences:
            sequence.tokens, sequence.pages = Watched(sequence.tokens), Watched(sequence.pages)
        Watched.read = machine.uploaded = 0
        for _ in range(16):
            engine.step()
        work.append((machine.uploaded, Watched.read))
        for sequence in sequences:
            engine.cancel(sequence)
        while engine.step():
            pass
    return work


@pytest.mark.parametrize("runner", ["paged", "per-sequence"])
def test_a_steps_host_work_does_not_grow_with_the_context(simulate, llama, runner):
    short, long = simulate(host_work, llama[0], "cuda:0", runner, [32, 320])
    assert short[0] > 0 and short[1] > 0 and long[0] <= short[0] and long[1] <= short[1]


@pytest.mark.slow
def test_the_launches_benchmark_counts_tritons_launches_and_no_read_back():
    command = [sys.executable, "-m", "benchmarks.launches", "--layers", "1", "--steps", "1", "--context", "600"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    rows = [line.split(" | ")[2:5] for line in printed.splitlines() if " tokens" in line]
    # The layer has 10 launches, of which 6 are Triton's. Triton samples in 2, and a prompt attends twice more.
    decode, mixed = ["48", "8", "0"], ["50", "10", "0"]
    assert rows == [decode, decode, decode, mixed, decode, decode]
    launches, moved = re.search(r"takes (\d+) launches, and moves (\S+) GB", printed).groups()
    assert int(launches) <= 10 and 0.2 < float(moved) <= 1
