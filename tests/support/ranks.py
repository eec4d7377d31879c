"""The ranks of a worker with --split tensor as real processes, where a test can plant a fault in any of them."""

import contextlib
import multiprocessing
import pickle
import tempfile
import traceback

from workers.common.ranks import RankLost, Ranks
from workers.common.settings import ModelSettings

LIMIT = 240  # seconds; it only stops a hang


def on_ranks(work, folder, devices="cpu+cpu", plant=None, method="forkserver", **settings):
    """What `work(service)` returns on rank 0, or raises. `plant(rank)` runs first in every rank."""
    context = multiprocessing.get_context(method)
    context.set_forkserver_preload(["workers.model.startup", "pytest"])  # so that a rank starts at once
    settings = ModelSettings(model=str(folder), devices=devices, split="tensor", **{"dtype": "float32"} | settings)
    pairs = [context.Pipe() for _ in devices.split("+")[1:]]
    links = [[ours for ours, _ in pairs], *([theirs] for _, theirs in pairs)]
    results, report = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as private:
        shared = (len(links), f"{private}/store", report, plant, pickle.dumps((work, settings)))
        processes = [context.Process(target=_run, args=(rank, own, *shared)) for rank, own in enumerate(links)]
        try:
            for process in processes:
                process.start()
            for end in (report, *(link for own in links for link in own)):
                end.close()
            assert results.poll(LIMIT), "the ranks hang"
            result = pickle.loads(results.recv_bytes())
        finally:
            for process in processes:
                process.kill()
                process.join()
    if isinstance(result, Exception):
        raise result
    return result


def _run(rank, links, size, store, report, plant, pickled):
    if plant:
        plant(rank)
    import torch

    from workers.model import startup
    from workers.plan import plan

    torch.set_num_threads(1)
    work, settings = pickle.loads(pickled)
    ranks = Ranks(rank, size, links, store, LIMIT)
    try:
        (launch,) = plan([settings], alone=True)
        if rank:
            with contextlib.suppress(RankLost):
                startup.start_follower(launch, ranks)()
            return
        result = work(startup.start(launch, ranks))
    except Exception as error:
        if rank:
            raise
        error.add_note(traceback.format_exc())
        result = error
    report.send_bytes(pickle.dumps(result))
