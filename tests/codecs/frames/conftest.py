import pytest

from archiver.codecs.frames import writing


@pytest.fixture
def short_partitions(monkeypatch):
    """Partitions of 100 rows, so that a small frame has many."""
    monkeypatch.setattr(writing, "PARTITION_ROWS", 100)
