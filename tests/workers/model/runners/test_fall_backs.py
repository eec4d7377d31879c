"""What the start-up checks of a sampler and of a layer's parts must catch."""

import pytest
import torch
from msgspec.structs import replace
from torch import nn

from tests.support.engines import start_service
from tests.support.models import save_tiny
from workers.model.backends.cpu.backend import CpuBackend
from workers.model.backends.cpu.build import can_build
from workers.model.decoder import Unrecognised, describe_layer
from workers.model.probe import COARSE, Reference
from workers.model.runners.fast_paths import sampler_fault
from workers.model.sampling.sampler import Sampler
from workers.protocol.messages import Sampling


class Ignoring(Sampler):
    def __init__(self, setting):
        super().__init__()
        self.default = {setting: getattr(Sampling(), setting)} if setting else {}

    def sample(self, logits, rows):
        samplings = [row.request.sampling.model_copy(update=self.default) for row in rows]
        requests = [
            row.request.model_copy(update={"sampling": each}) for row, each in zip(rows, samplings, strict=True)
        ]
        return super().sample(logits, [replace(row, request=each) for row, each in zip(rows, requests, strict=True)])


@pytest.mark.parametrize(
    "setting", [None, "temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "frequency_penalty"]
)
def test_a_sampler_that_ignores_one_setting_is_caught(setting):
    reference = Reference([[1]], [torch.zeros(1, 151936)], torch.bfloat16, COARSE)
    assert (sampler_fault(reference, Ignoring(setting), torch.device("cpu")) is None) == (setting is None)


@pytest.mark.parametrize("norm", [nn.LayerNorm(64, bias=False), nn.RMSNorm(64)], ids=["layer norm", "no epsilon"])
def test_another_kind_of_norm_is_not_taken_for_an_rms_norm(tmp_path, norm):
    layer = save_tiny(tmp_path).model.layers[0]
    assert describe_layer(layer).attention_norm.epsilon == 1e-6
    layer.input_layernorm = norm
    nn.init.constant_(norm.weight, 0.3)
    with pytest.raises(Unrecognised, match="no RMS norm"):
        describe_layer(layer)


@pytest.mark.skipif(not can_build(), reason="needs a C compiler")
def test_an_error_while_fusing_is_a_warning(tmp_path, monkeypatch):
    save_tiny(tmp_path)
    monkeypatch.setattr(CpuBackend, "fuse", lambda *arguments: 1 / 0)
    deployment = start_service(tmp_path).handshake.deployment
    assert deployment.execution == "eager" and "ZeroDivisionError" in deployment.warnings[0]
