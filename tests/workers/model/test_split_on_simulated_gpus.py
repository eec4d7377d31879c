"""Two ranks on simulated GPUs, with gloo in NCCL's place: fused layers and graphs, with the exchanges inside them."""

from importlib.util import find_spec

import pytest

from tests.support import simulated_gpu
from tests.support.ranks import on_ranks
from tests.support.simulated_gpu import machine
from tests.support.simulated_gpu.tensors import inner

# Only looked for, since the ranks import this module before they turn on Triton's interpreter.
pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")

PROMPT, COUNT = [5, 9, 120, 33, 7], 4
SMALL = {"max_batch": 2, "step_tokens": 8, "kv_memory": 2**16, "max_context": 20, "speculate": False}


def simulate_with_a_fault(rank):
    """Rank 1 can't capture its graph of one row. transformers must not have been imported yet."""
    simulated_gpu.install()
    machine.reset(gpus=2)
    import torch.distributed as dist

    from workers.model import collectives
    from workers.model.backends.cuda import attention

    def as_kernel(exchange):
        def launch(*tensors, **options):
            assert all(each.device == machine.device() for each in tensors)
            machine.launch("nccl", lambda: exchange(*map(inner, tensors), **options))

        return launch

    join, read = dist.init_process_group, attention.read
    dist.init_process_group = lambda backend, device_id, **options: join("gloo", **options)
    dist.all_reduce, dist.broadcast = as_kernel(dist.all_reduce), as_kernel(dist.broadcast)
    collectives.all_gather = as_kernel(collectives.all_gather)

    def read_unless_captured(query, *others, **options):
        if rank == 1 and len(query) == 1 and machine.thread.recording is not None:
            raise RuntimeError("planted")
        return read(query, *others, **options)

    attention.read = read_unless_captured


def answer(service):
    from tests.support.engines import request, run

    machine.clear_counts()
    (event,) = run(service.engine, request(PROMPT, COUNT))
    return (
        event["ids"],
        service.handshake.deployment,
        machine.faults + machine.syncs,
        machine.replayed,
        machine.launches,
    )


@pytest.mark.slow
def test_the_ranks_capture_the_same_graphs_and_never_wait_for_the_device(tmp_path):
    from tests.support.models import greedy, save_tiny

    model = save_tiny(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    ids, deployment, faults, replayed, launches = on_ranks(
        answer, tmp_path, "cuda:0+cuda:1", simulate_with_a_fault, "spawn", **SMALL
    )
    assert (ids, faults) == (greedy(model, PROMPT, COUNT), [])
    assert deployment.execution == "captured" and "fused layers" in deployment.execution_reason, deployment.warnings
    (warning,) = deployment.warnings
    assert "without CUDA graphs at 1 rows" in warning and "planted" in warning
    assert replayed["nccl"] == COUNT * 4  # the embeddings, attention, the MLP and the logits
    assert launches["nccl"] == COUNT - 1  # each step that was queued ahead got its token from rank 0's device
