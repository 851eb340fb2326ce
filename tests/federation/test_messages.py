"""What `remote`, `get` and `destroy` promise, seen from one process."""

import enum
import errno
import hashlib
import os
import pickle
import shutil
import threading

import numpy as np
import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import example, given, settings
from hypothesis import strategies as st

import archiver
from archiver import ConflictError, SignatureError
from archiver.errors import GaveUpError
from archiver.federation import Federation, Party, receiving
from archiver.storage.local import LocalStorage
from tests.backends import on_azure_too
from tests.federation.parties import ARBITER, GUEST, HOST, PEERS, everyone, join, messages
from tests.helpers import MIB
from tests.keys import ALICE_PUB, CAROL, CAROL_PUB

pytestmark = pytest.mark.quick


class Counted:
    pickled = 0

    def __getstate__(self):
        Counted.pickled += 1
        return {"some": "state"}


@on_azure_too
def test_an_exchange_on_every_back_end(backend):
    guest, host, arbiter = everyone(backend.url("x"))
    numbers = np.arange(MIB // 4)
    host.remote(None, "n", "t", [ARBITER])
    guest.remote({"numbers": numbers}, name="n", tag="t", parties=[HOST, ARBITER])
    with pytest.raises(ConflictError, match=r"Party\('host', 10000\) has not yet read"):
        guest.remote("again", "n", "t", [GUEST, HOST])
    with pytest.raises(TimeoutError, match=r"from Party\('arbiter', 1\)\. Nothing"):
        arbiter.get("n", "t", [GUEST, ARBITER, HOST], timeout=0)

    first, second = arbiter.get("n", "t", [GUEST, HOST])
    assert np.array_equal(first["numbers"], numbers) and second is None
    assert np.array_equal(host.get("n", "t", [GUEST])[0]["numbers"], numbers)
    assert backend.files() == []
    guest.remote("again", "n", "t", [HOST])
    host.destroy()
    assert backend.files() == []


def test_a_value_is_serialised_once_even_if_it_can_be_read_only_once(tmp_path):
    guest, *others = everyone(tmp_path, trusted=[Counted])
    batches = (pa.record_batch({"a": [n]}) for n in range(3))
    stream = pa.RecordBatchReader.from_batches(pa.schema({"a": pa.int64()}), batches)
    before = Counted.pickled
    guest.remote([Counted(), stream], "n", "t", iter([HOST, ARBITER, HOST]))

    assert Counted.pickled == before + 1
    for other in others:
        (counted, table), again = other.get("n", "t", [GUEST, GUEST])
        assert counted.some == "state" and table["a"].to_pylist() == [0, 1, 2]
        assert again[0] is counted


def test_get_waits_for_all_and_answers_in_the_order_asked(tmp_path, monkeypatch):
    guest, host, arbiter = everyone(tmp_path)
    late = [(guest, "from guest"), (host, "from host")]

    def sleep(seconds):
        sender, value = late.pop()
        sender.remote(value, "n", "t", [ARBITER])

    monkeypatch.setattr(receiving.time, "sleep", sleep)
    assert arbiter.get("n", "t", [GUEST, HOST]) == ["from guest", "from host"]
    assert arbiter.get("n", "t", []) == []


@pytest.mark.parametrize(("url", "most"), [(None, 1300), ("memory://idle", 150)])
def test_ten_idle_minutes_take_few_looks(tmp_path, monkeypatch, url, most):
    class Clock:
        now, pauses = 0, []

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds
            self.pauses.append(seconds)

    monkeypatch.setattr(receiving, "time", clock := Clock())
    with pytest.raises(TimeoutError, match="after 600 s") as caught:
        join(url or tmp_path, HOST).get("n", "t", [GUEST], timeout=600)
    assert isinstance(caught.value, archiver.ArchiveError)
    assert clock.now == 600 and clock.pauses[0] <= 0.02 and len(clock.pauses) < most


def test_a_refusal_consumes_nothing(tmp_path):
    guest, host, arbiter = everyone(tmp_path)
    guest.remote(1, "n", "t", [ARBITER])
    host.remote(Counted(), "n", "t", [ARBITER])
    with pytest.raises(archiver.UntrustedError):
        arbiter.get("n", "t", [GUEST, HOST])
    with pytest.raises(SignatureError, match="not signed by"):
        join(tmp_path, ARBITER, peers={**PEERS, HOST: ALICE_PUB}).get("n", "t", [GUEST, HOST])

    one, counted = join(tmp_path, ARBITER, trusted=iter([Counted])).get("n", "t", [GUEST, HOST])
    assert (one, type(counted)) == (1, Counted) and not messages(tmp_path)


def test_with_peers_only_the_senders_key_will_do(tmp_path):
    host = join(tmp_path, HOST)
    for tag, key in (("unsigned", None), ("another", CAROL)):
        join(tmp_path, GUEST, sign_with=key).remote(tag, "n", tag, [HOST])
        with pytest.raises(SignatureError):
            host.get("n", tag, [GUEST])
    with pytest.raises(SignatureError, match=r"no key for Party\('guest', 9999\)"):
        join(tmp_path, HOST, peers={}).get("n", "never sent", [GUEST])

    assert join(tmp_path, HOST, peers=None).get("n", "unsigned", [GUEST]) == ["unsigned"]
    changing = join(tmp_path, HOST, peers={GUEST: [ALICE_PUB, CAROL_PUB]})
    assert changing.get("n", "another", [GUEST]) == ["another"]
    changing.remote("a note", "n", "t", [HOST])
    assert changing.get("n", "t", [HOST]) == ["a note"]


@pytest.mark.parametrize(
    ("field", "old", "new"),
    [
        ("job", "job=job-42", "job=job-43"),
        ("name", "=n.t", "=m.t"),
        ("tag", "=n.t", "=n.u"),
        ("sender", "from=guest.9999", "from=guest.1"),
        ("recipient", "to=host.10000", "to=arbiter.1"),
    ],
)
def test_a_message_in_another_slot_is_refused(tmp_path, field, old, new):
    join(tmp_path, GUEST).remote(1, "n", "t", [ARBITER, HOST])
    source = str(messages(tmp_path)[1])
    os.renames(source, source.replace(old, new))
    asked = {"job": "job-42", "name": "n", "tag": "t", "sender": GUEST, "recipient": HOST}
    moved = {"job": "job-43", "name": "m", "tag": "u", "sender": Party("guest", 1)}
    job, name, tag, sender, recipient = (asked | {field: moved.get(field, ARBITER)}).values()

    for peers, error in ({sender: ALICE_PUB}, SignatureError), (None, archiver.ArchiveError):
        with pytest.raises(error, match=f"fields differ: {field}\\."):
            join(tmp_path, recipient, job, peers=peers).get(name, tag, [sender])


def test_a_file_that_is_no_message_is_refused_and_an_empty_one_is_not_yet_there(tmp_path):
    join(tmp_path, GUEST).remote("pay 100", "n", "t", [HOST])
    (file,) = messages(tmp_path)
    whole = file.read_bytes()
    for data in (whole.replace(b"100", b"900"), whole[:-30], pickle.dumps(1), archiver.dumps(1)):
        file.write_bytes(data)
        for peers, error in (PEERS, SignatureError), (None, archiver.CorruptArchiveError):
            with pytest.raises(error):
                join(tmp_path, HOST, peers=peers).get("n", "t", [GUEST])
    archiver.dump(1, file, metadata={"federation": 2})
    with pytest.raises(archiver.UnsupportedVersionError):
        join(tmp_path, HOST, peers=None).get("n", "t", [GUEST])
    file.write_bytes(b"")
    with pytest.raises(TimeoutError):
        join(tmp_path, HOST).get("n", "t", [GUEST], timeout=0)
    with pytest.raises(FileExistsError, match="an empty file"):  # A ConflictError would say it is.
        join(tmp_path, GUEST).remote(1, "n", "t", [HOST])


def test_a_failed_send_leaves_nothing(tmp_path):
    with pytest.raises(archiver.UnpicklableError, match=r"\['lock'\]"):
        join(tmp_path, GUEST).remote({"lock": threading.Lock()}, "n", "t", [HOST, ARBITER])
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_failed_commit_says_who_was_reached(tmp_path, monkeypatch):
    guest, _, arbiter = everyone(tmp_path)
    link = os.link

    def full_for_the_host(source, target):
        if "to=host" in target:
            raise OSError(errno.ENOSPC, "No space left on device")
        link(source, target)

    monkeypatch.setattr(os, "link", full_for_the_host)
    with pytest.raises(OSError, match=r"to=host.*No space.*did reach Party\('arbiter', 1\)"):
        guest.remote(5, "n", "t", [HOST, ARBITER])
    assert arbiter.get("n", "t", [GUEST]) == [5]
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_commit_with_no_answer_says_that_it_may_have_arrived(tmp_path, monkeypatch):
    def give_up(source, target):
        raise GaveUpError("the server does not answer.")

    monkeypatch.setattr(os, "link", give_up)
    with pytest.raises(OSError, match=r"may still have reached Party\('host', 10000\)"):
        join(tmp_path, GUEST).remote(5, "n", "t", [HOST])


def test_a_message_that_cannot_be_removed_costs_no_value(tmp_path, monkeypatch):
    guest, host, arbiter = everyone(tmp_path)
    guest.remote(1, "n", "t", [ARBITER])
    host.remote(2, "n", "t", [ARBITER])
    unlink = os.unlink

    def refuse_the_hosts(path):
        if "from=host" in path:
            raise PermissionError(errno.EACCES, "Permission denied")
        unlink(path)

    with (
        monkeypatch.context() as patch,
        pytest.warns(UserWarning, match="may not have been removed"),
    ):
        patch.setattr(os, "unlink", refuse_the_hosts)
        assert arbiter.get("n", "t", [GUEST, HOST]) == [1, 2]
    assert len(messages(tmp_path)) == 1

    guest.remote(1, "n", "t", [ARBITER])
    with monkeypatch.context() as patch, pytest.raises(PermissionError, match="remove the message"):
        patch.setattr(os, "unlink", refuse_the_hosts)
        arbiter.get("n", "t", [GUEST, HOST])
    with pytest.raises(TimeoutError, match=r"from Party\('host', 10000\)\."):
        arbiter.get("n", "t", [GUEST, HOST], timeout=0)
    host.remote(2, "n", "t", [ARBITER])
    assert arbiter.get("n", "t", [GUEST, HOST], timeout=0) == [1, 2]


def test_a_send_succeeds_if_its_message_is_read_at_once(tmp_path, monkeypatch):
    guest, host, _ = everyone(f"memory://{tmp_path.name}")
    copy, received = MemoryFileSystem.cp_file, []

    def copy_and_receive(*arguments):
        copy(*arguments)
        received.extend(host.get("n", "t", [GUEST], timeout=0))

    monkeypatch.setattr(MemoryFileSystem, "cp_file", copy_and_receive)
    guest.remote(1, "n", "t", [HOST])
    assert received == [1]


def test_an_object_that_holds_its_federation_does_not_send_the_key(tmp_path):
    guest = join(tmp_path, GUEST)
    with pytest.raises(
        archiver.UnpicklableError, match=r"\['link'\].*an internal object of archiver"
    ):
        guest.remote({"link": guest}, "n", "t", [HOST])
    assert not messages(tmp_path)


def test_a_message_that_came_during_a_send_is_kept(tmp_path):
    guest, host, _ = everyone(tmp_path)

    class Racing:
        def __reduce__(self):
            guest.remote("first", "n", "t", [HOST])
            return str, ("second",)

    with pytest.raises(ConflictError, match="has not yet read"):
        guest.remote(Racing(), "n", "t", [HOST])
    assert host.get("n", "t", [GUEST]) == ["first"]


AWKWARD = [
    "",
    ".",
    "..",
    "../../x",
    "/",
    "a",
    "A",
    "a.b",
    "a-b",
    "\0",
    "\ud800",
    "é" * 300,
    "$HOME",
]
TEXTS = st.sampled_from(AWKWARD) | st.text("ab.-/_A", max_size=3)


@settings(max_examples=10)
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=2, max_size=6, unique=True))
@example([("a-b", "c"), ("a", "b-c"), ("a.b", "c"), ("a", "b.c"), ("A", "b.c"), ("a_b", "c")])
def test_any_texts_have_a_slot_of_their_own(tmp_path_factory, pairs):
    root = tmp_path_factory.mktemp("texts") / "a/b/c"
    ways = [(Party("p", 1), "job", *pair) for pair in pairs]
    ways += [(Party(*pair), "job", "name", "tag") for pair in pairs]
    ways += [(Party("p", 1), job, "name", "tag") for job in {job for job, _ in pairs}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalStorage, "sync", lambda *_, **__: None)
        for number, (party, job, name, tag) in enumerate(ways):
            Federation(root, job, party).remote(number, name, tag, [party])

    files = [file.relative_to(root) for file in messages(root.parents[2])]
    assert len({str(file).lower() for file in files if len(file.parts) == 4}) == len(ways)
    for number, (party, job, name, tag) in enumerate(ways):
        assert Federation(root, job, party).get(name, tag, [party], timeout=0) == [number]


def test_the_layout_is_the_one_in_the_docs(tmp_path):
    join(tmp_path, GUEST).remote(1, "gradient", "Epoch 3", [HOST])
    digest = hashlib.sha256(b"8:gradient7:Epoch 3").hexdigest()[:32]
    folder = tmp_path / "to=host.10000/from=guest.9999/job=job-42"
    with archiver.open(folder / f"message=gradient.epoch_3.{digest}.zip") as archive:
        assert archive.metadata == {
            "federation": 1,
            "job": "job-42",
            "name": "gradient",
            "tag": "Epoch 3",
            "sender": ["guest", "9999"],
            "recipient": ["host", "10000"],
        }


def test_destroy_removes_this_jobs_messages_to_this_party_and_nothing_else(tmp_path):
    guest, host, arbiter = everyone(tmp_path)
    guest.remote(1, "n", "t", [HOST, ARBITER])
    arbiter.remote(2, "../n", "t", [HOST])
    host.remote(3, "n", "t", [GUEST])
    join(tmp_path, GUEST, "job-4").remote(4, "n", "t", [HOST])
    join(tmp_path, GUEST, "job-421").remote(5, "n", "t", [HOST])
    inbox = tmp_path / "to=host.10000"
    doomed = set(inbox.glob("*/job=job-42/*"))
    for name in ("notes.txt", "old-message=n.t.zip"):
        (inbox / "from=guest.9999/job=job-42" / name).touch()
    (inbox / "from=link.1").mkdir()
    (inbox / "from=link.1/job=job-42").symlink_to(inbox / "from=guest.9999/job=job-4")
    before = {path for path in tmp_path.rglob("*") if path.is_file()}

    host.destroy()

    assert len(doomed) == 2
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == before - doomed
    assert not (inbox / "from=arbiter.1/job=job-42").exists()
    shutil.rmtree(inbox)
    host.destroy()
    guest.remote(6, "n", "t", [HOST])
    assert host.get("n", "t", [GUEST]) == [6]


def test_a_party_is_known_by_its_texts():
    role = enum.Enum("Role", {"GUEST": "guest"}, type=str).GUEST
    same = Party("guest", "9999"), Party("guest", np.int64(9999)), Party(role, 9999)
    assert {GUEST, *same, *pickle.loads(pickle.dumps([GUEST]))} == {GUEST}
    assert Party("host", 9999) != GUEST != Party("guest", 999)
    assert (GUEST.role, GUEST.party_id) == ("guest", 9999)


def test_wrong_arguments_are_explained_before_anything_happens(tmp_path):
    guest = join(tmp_path, GUEST)
    for call, complaint in [
        (lambda: Party(9999, "guest"), "role must be text"),
        (lambda: Party("guest", 1.5), "party_id a whole"),
        (lambda: Federation(tmp_path, 42, GUEST), "job_id=42 is not text"),
        (lambda: Federation(tmp_path, "job", "guest"), "is not a party"),
        (lambda: join(tmp_path, GUEST, peers=[ALICE_PUB]), "must be a dict from parties"),
        (lambda: join(tmp_path, GUEST, peers={"host": ALICE_PUB}), "only parties"),
        (lambda: join(tmp_path, GUEST, peers={HOST: None}), "None for"),
        (lambda: guest.remote(1, "n", 3, [HOST]), "tag=3 is not text"),
        (lambda: guest.remote(1, "n", "t", HOST), "only parties"),
        (lambda: guest.get("n", "t", ["host"]), "only parties"),
        (lambda: guest.get("n", "t", [HOST], timeout=-1), "not a number of seconds"),
        (lambda: guest.get("n", "t", [HOST], timeout=float("nan")), "not a number of seconds"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            call()
    assert not list(tmp_path.iterdir())


def test_a_large_message_frees_its_slot_at_once_and_leaves_no_file_open(tmp_path):
    guest, host, _ = everyone(tmp_path)
    threads, value = set(threading.enumerate()), np.arange(3 * MIB)
    for _ in range(2):
        guest.remote(value, "n", "t", [HOST])
        assert np.array_equal(*host.get("n", "t", [GUEST]), value) and not messages(tmp_path)

    for thread in set(threading.enumerate()) - threads:
        thread.join(60)
    open_files = (os.path.realpath(f"/dev/fd/{number}") for number in os.listdir("/dev/fd"))
    assert not [name for name in open_files if str(tmp_path) in name]
