import pytest

from tests.support.fleets import Site
from tests.support.models import save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_tiny(folder, max_position_embeddings=4096)
    return folder


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)
