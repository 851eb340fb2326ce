import operator
import os
import signal
from unittest import mock

import pytest

import archiver
from archiver.tables import Session
from archiver.tables.encoding import blocks


def test_a_worker_killed_in_a_shuffle_costs_only_time(client, bucket, tmp_path):
    marker = tmp_path / "killed"

    def mapper(pairs):
        for key, value in pairs:
            if key == 15_000 and not marker.exists():
                marker.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            yield key % 100, value

    with Session(root=bucket.url("root"), client=client) as session:
        table = session.parallelize(range(20_000), 4)
        with mock.patch.object(blocks, "_digest", side_effect=AssertionError("rows in the caller")):
            sums = table.map_reduce_partitions(mapper, operator.add)
            joined = sums.join(table, operator.add).save_as("sums", "ns", partition=3)
        assert int(marker.read_text()) != os.getpid()
        assert dict(joined) == {key: sum(range(key, 20_000, 100)) + key for key in range(100)}
    assert all(name.startswith("root/tables/ns/sums/") for name in bucket.files())
    assert not any(name.endswith(".mdb") for name in bucket.files())
    with Session(root=bucket.url("root")) as session:
        assert session.load("sums", "ns").get(0) == 1_990_000


def test_an_exception_arrives_as_itself(client, tmp_path):
    with Session(root=tmp_path, client=client) as session:
        with pytest.raises(ZeroDivisionError) as caught:
            session.parallelize(range(50)).map_values(lambda value: 1 / (value - 7))
        assert "at the key 7" in str(caught.value.__cause__)


def test_a_cluster_needs_a_root_and_a_client(client, tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="Client"):
        Session(root=tmp_path, client="tcp://127.0.0.1:9")
    monkeypatch.delenv("ARCHIVER_HOME")
    with pytest.raises(archiver.ArchiveError, match="needs a root"):
        Session(client=client)
