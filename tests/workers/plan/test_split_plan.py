"""What --split tensor refuses, and how each rank's share is counted, from configs alone."""

import re

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoConfig

from gateway.cli import main as cli
from tests.support.architectures import ARCHITECTURES
from tests.support.devices import describe_machine, save_config
from tests.support.models import TINY, save_tiny
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model.loading.split import NotSplittable, plan_rank, share_heads
from workers.plan import plan
from workers.plan.estimate import estimate


def estimated(folder, **settings):
    settings = ModelSettings(model=str(folder), **{"devices": "cpu+cpu", "split": "tensor"} | settings)
    (launch,) = plan([settings], alone=True, weights=False)
    return estimate(launch)


@pytest.mark.parametrize(("queries", "kv"), [(9, 3), (15, 5), (32, 8), (8, 1), (28, 4), (8, 8)])
@pytest.mark.parametrize("size", [2, 3, 4, 7, 8])
def test_every_query_head_is_on_one_rank_with_its_own_kv_head(queries, kv, size):
    shares = [share_heads(queries, kv, rank, size) for rank in range(size)]
    assert [head for share in shares for head in share.queries] == list(range(queries))
    for share in shares:
        local = [head for head in share.kv for _ in range(len(share.queries) // len(share.kv))]
        assert local and local == [head // (queries // kv) for head in share.queries]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("GPT-2", "transformers has no plan"),
        ("Phi-3", "has o_proj as rowwise_split_input"),
        ("gpt-oss", "its experts are not plain"),
        ("DeepSeek-V3", "kv_a_proj_with_mqa"),
        ("Jamba", "it has recurrent layers"),
        ("Mamba", "needs the paged runner, and it has no attention"),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_without_its_weights(tmp_path, name, reason):
    AutoConfig.for_model(ARCHITECTURES[name].model_type, **ARCHITECTURES[name].config).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=f"can't be split by tensor over 2 devices: .*{reason}.*--split layers"):
        estimated(tmp_path, task="generate")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"devices": "cpu"}, "nothing to split on cpu alone"),
        ({"devices": "auto"}, "nothing to split on cpu alone"),
        ({"devices": "+".join(["cpu"] * 5)}, "only 4 attention heads"),
        ({"device_map": "auto"}, "can't be used with --device-map"),
        ({"runner": "per-sequence"}, "can't be used with --runner per-sequence"),
        ({"adapter": "lora"}, "can't be used with --adapter"),
        ({"task": "embed"}, "it generates no text"),
    ],
)
def test_settings_that_cannot_be_split_are_refused(tmp_path, monkeypatch, settings, reason):
    describe_machine(monkeypatch)
    AutoConfig.for_model("llama", **TINY).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=reason):
        estimated(tmp_path, **settings)


def test_auto_joins_every_gpu_and_each_rank_counts_its_share(tmp_path, monkeypatch):
    describe_machine(monkeypatch, 80, 80, 80, 48)
    placement = estimated(save_config(tmp_path, "70b"), devices="auto").placement
    assert list(placement.uses) == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]
    for use in placement.uses.values():
        assert use.weights == pytest.approx(2 * 70.55e9 / 4, rel=0.001)
        assert use.token_bytes == 80 * 2 * 2 * 128 * 2  # layers, K and V, heads, their size, bytes
    smallest = placement.uses["cuda:3"]
    assert placement.tokens == smallest.room // smallest.token_bytes


@pytest.mark.parametrize(
    ("peers", "facts", "advice"),
    [
        (True, {}, "--split tensor suits"),
        (False, {}, "--split layers suits many clients"),
        (True, {"product": "another"}, "--split layers suits, since the GPUs differ"),
    ],
)
def test_doctor_shows_each_rank_and_says_which_split_suits(tmp_path, monkeypatch, peers, facts, advice):
    describe_machine(monkeypatch, 24, 24, **facts)
    monkeypatch.setattr(cli, "configure_logging", lambda: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda one, other: peers)
    output = CliRunner().invoke(cli.main, ["doctor", save_config(tmp_path, "8b"), "--split", "tensor"]).output
    assert re.findall(r"rank (\d) on (\S+): (.*?) of weights", output) == [
        ("0", "cuda:0", "7.5 GiB"),
        ("1", "cuda:1", "7.5 GiB"),
    ]
    assert advice in output


def test_an_mlp_that_looks_across_its_whole_width_is_refused(tmp_path):
    model = save_tiny(tmp_path)
    assert plan_rank(model, 0, 2).summed
    model.model.layers[1].mlp.activation_sparsity = 0.95  # as Gemma 3n's first layers have
    with pytest.raises(NotSplittable, match="whole width"):
        plan_rank(model, 0, 2)
