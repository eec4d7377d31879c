import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

from tests.support import simulated_gpu


@pytest.fixture(scope="session")
def simulate():
    """Calls a test module's function in a process that has the simulated GPUs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), simulated_gpu.install) as pool:

        def call(function, *arguments, **options):
            # Pickled here, since multiprocessing would send tensors through a socket, which that process may not open.
            return pickle.loads(pool.submit(_call, pickle.dumps(partial(function, *arguments, **options))).result())

        yield call


def _call(pickled):
    return pickle.dumps(pickle.loads(pickled)())
