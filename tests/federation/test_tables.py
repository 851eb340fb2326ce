"""Tables and lazy arrays as messages, and the example that trains on them."""

import dask.array as da
import numpy as np
import pytest

import archiver
from archiver.tables import Session
from tests import backends
from tests.federation.parties import ARBITER, GUEST, HOST, join, messages
from tests.helpers import ROOT, python


class Reading:
    def __init__(self, value):
        self.value = value


@pytest.fixture
def sessions(tmp_path):
    """The receiver's is the outer one, which a plain `load` would not choose."""
    with Session(root=tmp_path / "host") as theirs, Session(root=tmp_path / "guest") as ours:
        yield ours, theirs


def test_a_received_table_is_a_snapshot_in_the_receivers_session(tmp_path, sessions):
    ours, theirs = sessions
    table = ours.create_table("customers", "job", 3)
    table.put_all((f"c{n}", n) for n in range(100))
    guest = join(tmp_path / "x", GUEST)
    guest.remote(table, "alone", "t", [HOST, ARBITER])
    guest.remote({"nested": [table, table], "w": np.ones(2)}, "nested", "t", [HOST])
    table.put("c0", "changed")
    table.delete("c1")

    host = join(tmp_path / "x", HOST, session=theirs)
    (alone,), (nested,) = host.get("alone", "t", [GUEST]), host.get("nested", "t", [GUEST])
    (by_default,) = join(tmp_path / "x", ARBITER).get("alone", "t", [GUEST])

    assert by_default.namespace == ours.session_id
    ours.stop()
    assert nested["nested"][0] is nested["nested"][1] and not messages(tmp_path / "x")
    for received in (alone, nested["nested"][0]):
        assert (received.namespace, received.partitions) == (theirs.session_id, 3)
        assert dict(received.collect()) == {f"c{n}": n for n in range(100)}


def test_a_tables_values_need_trust_and_a_running_session(tmp_path, sessions):
    ours, theirs = sessions
    table = ours.parallelize([Reading(7)], partition=1)
    join(tmp_path / "x", GUEST).remote(table, "n", "t", [HOST])
    with pytest.raises(archiver.UntrustedError):
        join(tmp_path / "x", HOST, session=theirs).get("n", "t", [GUEST])
    stopped = join(tmp_path / "x", HOST, session=ours, trusted=[Reading])
    ours.stop()
    with pytest.raises(archiver.ArchiveError, match="stopped"):
        stopped.get("n", "t", [GUEST])
    with pytest.raises(ValueError, match="is not a session"):
        join(tmp_path / "x", HOST, session="job-42")

    host = join(tmp_path / "x", HOST, session=theirs, trusted=[Reading])
    assert host.get("n", "t", [GUEST])[0].get(0).value == 7


def test_a_dask_array_outlives_its_message(tmp_path):
    join(tmp_path, GUEST).remote(da.arange(400_000, chunks=150_000), "n", "t", [HOST, ARBITER])
    received = [join(tmp_path, party).get("n", "t", [GUEST])[0] for party in (HOST, ARBITER)]
    assert not messages(tmp_path)
    assert all(np.array_equal(each.compute(), np.arange(400_000)) for each in received)


def test_the_example_trains_through_s3_what_one_process_would():
    s3 = backends.S3()
    example = ROOT / "examples/federated_training.py"
    output = python(example, s3.url("x"), "--rows", 350, "--epochs", 2).stdout
    assert "280 customers, the host 300, both 240." in output and "They are the same." in output
    assert s3.files() == []


SPAWNED = """
import dataclasses, multiprocessing, sys
from archiver.tables import Session

@dataclasses.dataclass
class Row:
    number: int

def doubled(row):
    return Row(2 * row.number)

def party():
    with Session(max_workers=1, root=sys.argv[1]) as session:
        print(session.parallelize([Row(21)]).map_values(doubled).get(0) == Row(42))

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=party).start()
"""


def test_a_party_in_a_spawned_process_may_use_its_scripts_classes_and_functions(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNED)
    assert python(tmp_path / "script.py", tmp_path / "root").stdout == "True\n"
