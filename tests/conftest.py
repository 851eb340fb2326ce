import gc
import os

# Training gives the same bits in every run only on one thread. This must precede NumPy's import.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import pytest
from hypothesis import settings

from tests import backends

# No test may reach for a cloud's metadata service, or for any server but its own.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
if "ARCHIVER_TEST_S3" not in os.environ:
    os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection visits all that the test modules have imported.


@pytest.fixture(params=backends.BACKENDS)
def backend(request, tmp_path):
    """A fresh folder on each back end."""
    return backends.ALL[request.param](tmp_path)


@pytest.fixture(params=["directory", "zip"])
def container(request):
    return request.param


@pytest.fixture
def place(backend, container):
    """Where an archive can go, in each container on each back end."""
    return backends.Place(backend, container)


@pytest.fixture
def path(tmp_path, container):
    """A local path whose name selects each container."""
    return tmp_path / backends.NAMES[container]
