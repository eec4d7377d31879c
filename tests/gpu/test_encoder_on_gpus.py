"""An embedder at BERT-large's widths in bfloat16, through the official SDK, against transformers."""

import random

import pytest
import torch
from torch.nn.attention import sdpa_kernel
from transformers import AutoModel

from tests.gpu.machine import DEVICE, sized
from tests.gpu.wide_models import WITHOUT_CUDNN, assert_within_rounding
from tests.support.encoders import save_encoder
from tests.support.servers import Server

pytestmark = pytest.mark.gpu

WIDTH = sized(1024, 128)
SIZES = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": WIDTH // 64}


@torch.inference_mode()
def mean_pooled(folder, dtype, inputs):
    model = AutoModel.from_pretrained(folder, dtype=dtype, device_map=DEVICE, use_kernels=False)
    with sdpa_kernel(WITHOUT_CUDNN):
        return [model(torch.tensor([ids], device=DEVICE))[0][0].float().mean(0).cpu() for ids in inputs]


def test_inputs_of_many_lengths_get_the_vectors_of_transformers(tmp_path, record_property):
    model = save_encoder(tmp_path, **SIZES, max_position_embeddings=512, initializer_range=1.28 / WIDTH**0.5)
    model.bfloat16().save_pretrained(tmp_path)  # so that float32 starts from the same weights
    rng = random.Random(0)
    inputs = [rng.choices(range(5, 130), k=length) for length in (1, 512, *rng.sample(range(2, 512), sized(126, 30)))]
    with Server("serve", tmp_path, "--name=wide", f"--devices={DEVICE}", "--dtype=bfloat16") as server:
        batches = [inputs[:1], inputs[1:2], inputs[2:9], inputs[9:]]
        replies = [server.client.embeddings.create(model="wide", input=batch) for batch in batches]
        (worker,) = server.workers
        assert (worker["device_map"], worker["dtype"], worker["warnings"]) == ({"": DEVICE}, "bfloat16", [])
    served = [torch.tensor(each.embedding) for reply in replies for each in reply.data]
    rounded, exact = (mean_pooled(tmp_path, dtype, inputs) for dtype in (torch.bfloat16, torch.float32))
    record_property("vector error", assert_within_rounding(served, rounded, exact))
