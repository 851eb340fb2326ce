import pytest

from archiver.codecs.frames import reading, tiling


@pytest.fixture
def short_partitions(monkeypatch):
    """Partitions of 100 rows, so that a small frame has many."""
    monkeypatch.setattr(tiling, "PARTITION_ROWS", 100)


@pytest.fixture(params=["whole", "by cell"])
def either_read(request, monkeypatch):
    """Load small frames as usual, and then in the way that large frames are loaded."""
    if request.param == "by cell":
        monkeypatch.setattr(reading, "SMALL_FRAME_BYTES", -1)
