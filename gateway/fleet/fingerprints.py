"""What the gateway does about workers of one model whose fingerprints differ."""

import logging

from gateway.fleet.worker import Worker
from workers.protocol.messages import Handshake

log = logging.getLogger("baton")


def match_releases(workers: list[Worker], replaced: Handshake | None = None) -> None:
    """Give each worker of an earlier release the fingerprint of a newer one that has the same legacy fingerprint.

    `replaced` is of a process that has just lost its place, as in a rollback. Its answers may be waiting.
    """
    handshakes = [replaced, *(worker.handshake for worker in workers)]
    current = {each.legacy_fingerprint: each.fingerprint for each in handshakes if each}
    for worker in workers:
        if (own := worker.handshake) and own.legacy_fingerprint is None and own.fingerprint in current:
            names = {"fingerprint": current[own.fingerprint], "legacy_fingerprint": own.fingerprint}
            worker.handshake = own.model_copy(update=names)


def note_mismatch(workers: list[Worker], fingerprint: str, name: str | None) -> None:
    """A job has to wait. Log and mark the workers that only their fingerprints keep from taking it."""
    for worker in _strangers(workers, fingerprint, name):
        if worker.mismatch != (warning := _mismatch(worker, fingerprint)):
            worker.mismatch = warning
            log.warning("%s", warning)


def explain_mismatch(workers: list[Worker], fingerprint: str, name: str | None, adapter: str = "") -> str | None:
    """Why a job found no worker, if one was ready."""
    for worker in workers:
        if worker.serving and worker.suits(fingerprint, name, 0) and not worker.holds(adapter):
            return f"{worker.id} lacks this answer's adapter. Give all of a model's workers the same --lora files."
    return next((_mismatch(worker, fingerprint) for worker in _strangers(workers, fingerprint, name)), None)


def _strangers(workers: list[Worker], fingerprint: str, name: str | None) -> list[Worker]:
    return [each for each in workers if each.serving and each.names[0] == name and not each.answers_to(fingerprint)]


def _mismatch(worker: Worker, fingerprint: str) -> str:
    return (
        f"{worker.id} can't go on with answers of the fingerprint {fingerprint}, as its own is {worker.fingerprint}. "
        "Give all of a model's workers the same weights, config, adapter, tokenizer and quantisation."
    )
