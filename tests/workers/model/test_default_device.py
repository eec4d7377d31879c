"""No tensor of a step may land on the default device: on a GPU, that is inputs in one place and weights in another."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.architectures import save
from tests.support.engines import request, run, start_service
from tests.support.models import random_prompt
from workers.protocol.messages import Sampling

pytestmark = pytest.mark.slow

OPTIONS = {
    "temperature": 0.8,
    "top_p": 0.9,
    "top_k": 20,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.3,
    "logit_bias": {5: 2.0},
    "seed": 3,
}


class MetaTensors(TorchDispatchMode):
    """Makes `meta` the default device, and notes each operation that touches it, even if the result goes unused."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if any(isinstance(each, torch.Tensor) and each.is_meta for each in tree_leaves((args, result))):
            self.found.append(func)
        return result

    def run(self, function, *arguments):
        with torch.device("meta"), self:
            return function(*arguments)


def test_the_check_sees_a_stray_tensor():
    check = MetaTensors()
    check.run(lambda: torch.arange(3))
    assert check.found
    assert OPTIONS.keys() == Sampling.model_fields.keys()


@pytest.mark.parametrize(
    ("name", "runner"),
    [("Llama", "paged"), ("Gemma 2", "paged"), ("Gemma 2", "per-sequence"), ("Jamba", "auto"), ("T5", "auto")],
)
@pytest.mark.parametrize("eager", [False, True])
def test_no_tensor_of_a_step_is_made_on_the_default_device(tmp_path, name, runner, eager):
    save(tmp_path, name)
    engine = start_service(tmp_path, runner=runner, step_tokens=32, eager=eager).engine
    requests = [
        request(random_prompt(40), 4),
        request(random_prompt(9), 6, min_tokens=6, stop_ids=[2], logprobs=2, **OPTIONS),
        request(random_prompt(40, seed=1), 3, score_prompt=name != "T5", logprobs=1, generated=[8]),
    ]
    check = MetaTensors()
    events = check.run(run, engine, *requests)
    assert check.found == []
    assert [event["ids"] for event in events] == [event["ids"] for event in run(engine, *requests)]
    assert [event["finish"] for event in events] == ["length"] * 3
