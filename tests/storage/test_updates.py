"""Copies that take what they can from a base, or from a copy that was killed."""

import os
import re
import signal
import threading
import warnings
from contextlib import closing

import numpy as np
import pytest

import archiver
from archiver import foreign
from archiver.container.encryption.keys import identities, recipients
from archiver.container.in_place import share_archive
from archiver.pickling.load.contents import Contents
from archiver.storage.base import Storage
from archiver.storage.local import LocalStorage
from tests import backends
from tests.fidelity.corpus import same
from tests.helpers import MIB
from tests.keys import ALICE, ALICE_PUB, BOB
from tests.storage.proxy import RESET, Refuse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def version(*seeds, size=2 * MIB):
    return {
        f"w{seed}": np.frombuffer(np.random.default_rng(seed).bytes(size), "u1") for seed in seeds
    }


OLD, NEW = version(1, 2, 3, 4), version(1, 2, 9, 3, 4)


def sent(proxy):
    return sum(request.size for request in proxy.requests)


def received(proxy):
    return sum(request.reply_size for request in proxy.requests)


def upload(proxy, source, url, **options):
    archiver.copy(source, url, target_options={"endpoint_url": proxy.url}, **options)


def download(proxy, url, target, **options):
    archiver.copy(url, target, source_options={"endpoint_url": proxy.url}, **options)


def flip(data):
    return data[:-1] + bytes([data[-1] ^ 1])


@pytest.mark.parametrize(
    "options", [{}, {"sign_with": ALICE}, {"compression": "zstd"}], ids="".join
)
@pytest.mark.parametrize("target", ["old", "new"])
def test_an_upload_sends_only_what_changed_and_stands_alone(s3, proxy, path, options, target):
    archiver.dump(OLD, path, **options)
    archiver.copy(path, s3.url("old"))
    archiver.dump(NEW, path, **options)
    upload(proxy, path, s3.url(target), base=s3.url("old"))
    assert 2 * MIB <= sent(proxy) < 2.1 * MIB
    assert received(proxy) < 0.1 * MIB
    for name in s3.files():
        if not name.startswith(target):
            s3.remove(name)
    signer = ALICE_PUB if "sign_with" in options else None
    same(NEW, archiver.load(s3.url(target), signed_by=signer))


def test_a_download_fetches_only_what_changed(direct, proxy, path):
    direct.dump(NEW, sign_with=ALICE)
    archiver.dump(OLD, path, sign_with=BOB, compression="zstd")
    download(proxy, direct.url, path, base=path, signed_by=ALICE_PUB)
    assert 2 * MIB <= received(proxy) < 2.3 * MIB
    same(NEW, archiver.load(path, signed_by=ALICE_PUB))


def test_damage_in_a_base_never_reaches_the_copy(s3, tmp_path):
    archiver.dump(OLD, tmp_path / "old")
    archiver.dump(NEW, tmp_path / "new")
    archiver.copy(tmp_path / "old", s3.url("old"))
    first, second, *_ = (name for name in s3.files() if name.endswith(".bin"))
    s3.write(first, flip(s3.read(first)))
    s3.remove(second)
    archiver.copy(tmp_path / "new", s3.url("new"), base=s3.url("old"))
    same(NEW, archiver.load(s3.url("new")))

    first, second, *_ = (tmp_path / "old").rglob("*.bin")
    first.write_bytes(flip(first.read_bytes()))
    second.unlink()
    archiver.copy(s3.url("new"), tmp_path / "back", base=tmp_path / "old")
    same(NEW, archiver.load(tmp_path / "back"))


@pytest.mark.parametrize(
    ("base", "cause"),
    [("absent", "absent"), ("old.zip", "must be a directory"), ("signed", "Only one of the two")],
)
def test_a_base_of_no_use_gives_a_warning_and_a_full_copy(s3, tmp_path, base, cause):
    archiver.dump(1, s3.url("old.zip"))
    archiver.dump(1, s3.url("signed"), sign_with=ALICE)
    archiver.dump(2, tmp_path / "new")
    with pytest.warns(UserWarning, match=f"copied in full.*{cause}"):
        archiver.copy(tmp_path / "new", s3.url("new"), base=s3.url(base))
    assert archiver.load(s3.url("new")) == 2


def killed(proxy, copy, is_bulk, allowed):
    """Run a copy in a child, and kill it once it has made so many requests for bulk data."""
    counted, dead = [], threading.Event()

    def stall(request):
        with proxy.counting:
            counted.extend([request] * is_bulk(request))
            is_late = is_bulk(request) and len(counted) > allowed
        if is_late:
            os.kill(child.pid, signal.SIGKILL)
            dead.wait()
            return RESET

    child = backends.Backend.processes.Process(target=copy)
    proxy.reset(stall)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # A fork beside the proxy's threads.
        child.start()
    child.join()
    dead.set()
    assert child.exitcode == -signal.SIGKILL
    proxy.reset()


@pytest.mark.parametrize("arrays", [6, 1])
def test_a_killed_upload_resumes(direct, proxy, small_pieces, monkeypatch, tmp_path, arrays):
    def copy():
        options = {"endpoint_url": proxy.url, "max_concurrency": 1}
        archiver.copy(tmp_path / "a", direct.url, target_options=options)

    monkeypatch.setattr(Storage, "piece_bytes", 5 * MIB)
    state = version(*range(arrays), size=30 * MIB // arrays)
    archiver.dump(state, tmp_path / "a")
    killed(proxy, copy, lambda request: request.size > MIB, 4)
    copy()
    assert sent(proxy) < 10.1 * MIB
    same(state, direct.load())
    assert direct.backend.uploads() == []


def test_resuming_leaves_the_parts_of_the_present_archive_alone(s3, proxy, monkeypatch, tmp_path):
    monkeypatch.setattr(Storage, "piece_bytes", MIB)
    state = np.ones(2 * MIB, "u1")
    archiver.dump(state, tmp_path / "a")
    archiver.copy(tmp_path / "a", s3.url("a"), compression="zstd")
    (part,) = (name for name in s3.files() if name.endswith(".bin"))
    s3.client.create_multipart_upload(Bucket=s3.bucket, Key=s3.prefix + part)  # Its reply was lost.
    proxy.reset(lambda request: Refuse(403, "AccessDenied") if request.commits else None)
    with pytest.raises(archiver.AccessError):
        upload(proxy, tmp_path / "a", s3.url("a"))
    same(state, archiver.load(s3.url("a")))


def test_a_copy_leaves_the_upload_of_a_copy_with_other_compression_alone(
    s3, proxy, small_pieces, monkeypatch, tmp_path
):
    """The first copy commits while the second is under way, and then the second fails."""

    def fault(request):
        completes = request.method == "POST" and "uploadId" in request.query
        if completes and not second_has_begun.is_set():
            first_is_uploading.set()
            second_has_begun.wait(60)
        elif request.size > MIB and first_is_uploading.is_set():
            second_has_begun.set()
            first.join(60)
        elif request.commits and not first.is_alive():
            return Refuse(403, "AccessDenied")

    monkeypatch.setattr(Storage, "piece_bytes", 5 * MIB)
    state = version(1, size=9 * MIB)["w1"] >> 1
    archiver.dump(state, source := tmp_path / "a")
    first_is_uploading, second_has_begun = threading.Event(), threading.Event()
    proxy.reset(fault)
    arguments = proxy, source, s3.url("a")
    first = threading.Thread(target=upload, args=arguments, kwargs={"compression": "zstd"})
    first.start()
    assert first_is_uploading.wait(60)
    with pytest.raises(archiver.AccessError):
        upload(*arguments)
    same(state, archiver.load(s3.url("a")))


def test_a_retried_copy_does_not_take_an_earlier_one_for_its_own(s3, proxy, tmp_path):
    source, url = tmp_path / "a", s3.url("a.zip")
    archiver.dump(1, source, encrypt_to=ALICE_PUB)
    archiver.copy(source, url)
    with closing(Contents(source, None)) as contents:
        share_archive(contents.reader, identities(ALICE), recipients(BOB.public_key()))
    proxy.once(RESET, lambda request: request.commits)
    upload(proxy, source, url)
    assert archiver.load(url, decrypt_with=BOB) == 1


def test_a_killed_download_resumes_and_checks_what_it_finds(s3, proxy, path, tmp_path):
    def copy():
        options = {"endpoint_url": proxy.url}
        archiver.copy(s3.url("a"), path, source_options=options)

    def copy_on_one_thread():
        LocalStorage.threads = 1
        copy()

    state = version(*range(8))
    archiver.dump(state, s3.url("a"))
    killed(proxy, copy_on_one_thread, lambda request: request.path.endswith(".bin"), 6)
    left = max((f for f in tmp_path.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)
    with left.open("r+b") as file:
        file.seek(1000)
        file.write(b"damage")
    copy()
    assert 6 * MIB <= received(proxy) < 8.1 * MIB
    same(state, archiver.load(path))
    assert not left.exists()


def test_a_copy_can_be_signed_and_labelled(direct, container):
    other = direct.backend.url(f"other-{direct.name}")
    direct.dump(OLD, metadata={"a": 1})
    archiver.copy(direct.url, other, sign_with=ALICE, metadata={"b": "2"})
    archiver.copy(other, direct.url, sign_with=BOB, signed_by=ALICE_PUB)
    for key in (ALICE, BOB):
        same(OLD, direct.load(signed_by=key.public_key()))
    with pytest.warns(UserWarning, match="do not cover the new metadata"):
        archiver.copy(direct.url, other, metadata={"a": True})
    with archiver.open(other) as archive:
        assert repr(archive.metadata) == repr({"a": True, "b": "2"})
    with pytest.raises(archiver.SignatureError):
        archiver.copy(other, direct.url, signed_by=ALICE_PUB)


def test_a_copy_on_the_server_checks_the_bulk_when_a_signer_is_demanded(s3):
    archiver.dump(OLD, s3.url("a"), sign_with=ALICE)
    part = next(name for name in s3.files() if name.endswith(".bin"))
    s3.write(part, flip(s3.read(part)))
    with pytest.raises(archiver.SignatureError):
        archiver.copy(s3.url("a"), s3.url("b"), signed_by=ALICE_PUB)
    assert not any(name.startswith("b") for name in s3.files())


@pytest.mark.parametrize(
    ("compression", "setting", "expected"),
    [(None, None, 32), (None, 40, 40), (None, 2, 2), ("zstd", None, 32)],
)
def test_a_load_keeps_many_requests_in_flight(s3, proxy, compression, setting, expected):
    together, waiting, most = threading.Event(), set(), [0]

    def hold(request):
        """Answer no request for bulk data until enough of them have come."""
        if request.path.endswith(".bin") and not together.is_set():
            with proxy.counting:
                waiting.add(request.number)
                most[0] = len(waiting)
            if len(waiting) >= expected:
                together.set()
            together.wait(15)

    # Compression by an eighth leaves each chunk large enough for four requests.
    state = version(*range(8), size=8 * MIB) if compression else version(*range(48), size=MIB)
    state = {name: array >> 1 for name, array in state.items()}
    archiver.dump(state, s3.url("a"), compression=compression)
    proxy.reset(hold)
    options = {"endpoint_url": proxy.url, "max_concurrency": setting}
    same(state, archiver.load(s3.url("a"), storage_options=options))
    assert most[0] == expected


def test_a_load_of_safetensors_keeps_many_requests_in_flight(s3, proxy, tmp_path):
    together, waiting = threading.Event(), set()

    def hold(request):
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", ""))
        if span and int(span[2]) - int(span[1]) > 60_000 and not together.is_set():
            waiting.add(request.number)
            if len(waiting) >= 32 or not together.wait(15):
                together.set()

    state = version(*range(36), size=1 << 16) | version(99, size=5 * MIB + 1)
    foreign.write(state, file := tmp_path / "a.safetensors")
    s3.write(file.name, file.read_bytes())
    proxy.reset(hold)
    for device in (None, "cpu"):
        options = {"storage_options": {"endpoint_url": proxy.url}, "device": device}
        loaded = archiver.load(s3.url(file.name), **options)
        assert all(np.array_equal(loaded[name], array) for name, array in state.items())
    assert len(waiting) == 32


@pytest.mark.parametrize("setting", [0, "8", 2.0, True])
def test_a_bad_concurrency_is_refused(setting):
    with pytest.raises(archiver.UsageError, match=r"max_concurrency.* 1 or more"):
        archiver.load("s3://bucket/a", storage_options={"max_concurrency": setting})
