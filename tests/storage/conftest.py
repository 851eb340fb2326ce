import os
import socket

import pytest

from archiver.storage import retries
from archiver.storage.s3 import upload
from tests import backends
from tests.helpers import MIB
from tests.storage.proxy import Proxy


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0.0001)


@pytest.fixture
def small_pieces(monkeypatch):
    """The smallest pieces that S3 takes, so that little data makes a multipart upload."""
    monkeypatch.setattr(upload, "PIECE_BYTES", 5 * MIB)


@pytest.fixture
def s3():
    return backends.S3()


@pytest.fixture(scope="session")
def running_proxy():
    backends.server("ARCHIVER_TEST_S3")
    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as proxy:
        yield proxy


@pytest.fixture
def proxy(running_proxy):
    running_proxy.reset()
    return running_proxy


@pytest.fixture
def direct(s3, container):
    return backends.Place(s3, container)


@pytest.fixture
def proxied(s3, container, proxy):
    """The same place as `direct`, reached through the proxy."""
    place = backends.Place(s3, container)
    place.options = {"endpoint_url": proxy.url}
    return place


@pytest.fixture(params=["refusing", "silent"])
def dead_address(request, monkeypatch):
    """A port of ours that refuses connections, or takes them and says nothing."""
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 0.05)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if request.param == "silent":
            port.listen(64)
        yield f"127.0.0.1:{port.getsockname()[1]}"
