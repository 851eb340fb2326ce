import pytest

from archiver.codecs.frames import tiling


@pytest.fixture
def short_partitions(monkeypatch):
    """Partitions of 100 rows, so that a small frame has many."""
    monkeypatch.setattr(tiling, "PARTITION_ROWS", 100)
