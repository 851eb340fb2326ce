"""`sign_with` and `signed_by`: what passes, what is refused, and what a signature outlives."""

import contextlib
import gzip
import json
import os
import pickle
import random
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import blake3
import numpy as np
import pyarrow as pa
import pytest

import archiver
from archiver import SignatureError
from archiver.container import in_place
from archiver.container.format.manifest import seal
from tests.helpers import MIB, ROOT, bytes_read, forge_stream, forged_manifest
from tests.keys import ALICE, ALICE_PUB, BOB, BOB_PUB, CAROL, CAROL_PUB, sign

BIG = np.arange(MIB // 4, dtype="f8")
STATE = {"big": BIG, "small": np.arange(5), "table": pa.table({"a": [1, 2], "b": ["x", "y"]})}
GRAPHLAB = ROOT / "tests/foreign/graphlab/data"


class Config:
    pass


def is_state(loaded):
    arrays = all(np.array_equal(loaded[key], STATE[key]) for key in ("big", "small"))
    return arrays and loaded["table"].equals(STATE["table"])


def flip(file, offset):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)


def big_part(folder):
    return max(folder.glob("w-*/*"), key=lambda file: file.stat().st_size)


def test_signatures_outlive_copies_and_more_signers_on_every_back_end(place, tmp_path):
    place.dump(STATE, sign_with=ALICE, compression="zstd")
    assert sign(place.url, BOB)
    beside = place.backend.url(f"copy-{place.name}")  # S3 makes this one on the server.
    other = tmp_path / ("other" if place.container == "zip" else "other.zip")
    archiver.copy(place.url, beside)
    archiver.copy(beside, other, compression=None)

    assert is_state(archiver.load(beside, signed_by=BOB_PUB))
    for keys in (ALICE_PUB, BOB_PUB, [CAROL_PUB, BOB_PUB], iter([ALICE_PUB])):
        assert is_state(archiver.load(other, signed_by=keys))
    with pytest.raises(SignatureError, match=r"not signed by SHA256:\S+\. It names SHA256:"):
        place.load(signed_by=CAROL_PUB)


def test_the_signature_is_the_one_in_the_specification(tmp_path):
    archiver.dump(STATE, tmp_path / "a", sign_with=ALICE)
    text = (tmp_path / "a/manifest.json").read_text()
    start = text.index('"content":') + len('"content":')
    content, end = json.JSONDecoder().raw_decode(text, start)
    (record,) = json.loads(text)["signatures"]

    assert (record["scheme"], record["key"]) == ("ed25519", ALICE_PUB.public_bytes_raw().hex())
    digest = blake3.blake3(text[start:end].encode()).hexdigest()
    message = f"archiver content signature 1\n{digest}".encode()
    assert record["signature"] == ALICE.sign(message).hex()
    assert content["algorithm"] == "blake3"
    chunks = [chunk[:2] for store in content["stores"] for chunk in store["chunks"]]
    assert [BIG.nbytes, blake3.blake3(BIG.tobytes()).hexdigest()] in chunks


def test_bytes_picklers_and_checkpoints_are_signed_and_checked(tmp_path):
    data = archiver.dumps(STATE, sign_with=ALICE)
    with archiver.Pickler(tmp_path / "a", sign_with=ALICE) as pickler:
        pickler.dump(STATE)
        pickler.dump(np.ones(3))
    steps = archiver.Checkpoints(tmp_path / "steps", sign_with=ALICE)
    steps.save(1, STATE, background=True)

    def unpickle(signed_by):
        with archiver.Unpickler(tmp_path / "a", signed_by=signed_by) as unpickler:
            first, second = unpickler
        assert second.sum() == 3
        return first

    for load in (
        lambda signed_by: archiver.loads(data, signed_by=signed_by),
        lambda signed_by: steps.load(1, signed_by=signed_by),
        lambda signed_by: steps.restore(signed_by=signed_by)[1],
        unpickle,
    ):
        assert is_state(load(ALICE_PUB)) and is_state(load(None))
        with pytest.raises(SignatureError):
            load(BOB_PUB)


def test_restore_passes_over_a_damaged_step_but_not_an_unsigned_one(tmp_path):
    steps = archiver.Checkpoints(tmp_path, sign_with=ALICE, incremental=False)
    for step in (1, 2):
        steps.save(step, BIG + step)
    first, second = sorted(tmp_path.iterdir())
    flip(big_part(second), 100)
    with pytest.warns(UserWarning, match="step 2 is damaged"):
        assert steps.restore(signed_by=iter([ALICE_PUB]))[0] == 1
    flip(big_part(first), 100)
    with pytest.raises(SignatureError, match="every checkpoint is damaged"):
        steps.restore(signed_by=ALICE_PUB)
    archiver.Checkpoints(tmp_path).save(3, BIG)
    with pytest.raises(SignatureError, match="is not signed"):
        steps.restore(signed_by=ALICE_PUB)


@pytest.mark.parametrize("before", [None, ALICE])
@pytest.mark.parametrize("after", [None, BOB])
def test_a_base_is_reused_only_under_the_same_digests(tmp_path, before, after):
    archiver.dump(STATE, tmp_path / "a", sign_with=before)
    archiver.dump(STATE, tmp_path / "b", sign_with=after, base=tmp_path / "a")

    assert is_state(archiver.load(tmp_path / "b", signed_by=after and BOB_PUB))
    linked = big_part(tmp_path / "a").samefile(big_part(tmp_path / "b"))
    assert linked == (bool(before) == bool(after))
    with pytest.raises(SignatureError):
        archiver.load(tmp_path / "b", signed_by=ALICE_PUB)


def test_select_and_scan_read_little_and_check_it(tmp_path):
    path = tmp_path / "a"
    archiver.dump(STATE, path, sign_with=ALICE)
    flip(big_part(path), MIB)
    with bytes_read() as total, archiver.open(path, signed_by=ALICE_PUB) as archive:
        assert archive.load(select="small").sum() == 10
        assert archive.scan("table", columns=["b"]).read_all()["b"].to_pylist() == ["x", "y"]
        assert total[0] < MIB // 16
        for read in (archive.load, archive.verify):
            with pytest.raises(SignatureError, match=r"affects \['big'\]"):
                read()
        (shared,) = set(path.glob("w-*/*.bin")) - {big_part(path)}
        shared.write_bytes(shared.read_bytes().replace(b"xy", b"xz"))
        with pytest.raises(SignatureError, match="not what was signed"):
            archive.scan("table").read_all()


def test_no_flipped_bit_and_no_cut_changes_what_loads(path):
    value = {"numbers": np.arange(40), "text": "pay 100"}
    archiver.dump(value, path, sign_with=ALICE, metadata={"to": "bob"}, durable=False)
    files = [path] if path.is_file() else [path / "manifest.json", *sorted(path.glob("w-*/*"))]
    rng, refused = random.Random(8), 0
    for _ in range(200):
        whole = (file := rng.choice(files)).read_bytes()
        if rng.random() < 0.1:
            file.write_bytes(whole[: rng.randrange(len(whole))])
        else:
            flip(file, rng.randrange(len(whole)))
        try:
            loaded = archiver.load(path, signed_by=ALICE_PUB)
        except SignatureError:
            refused += 1
        else:  # A zip's times and padding are no part of the archive.
            assert path.is_file() and loaded["text"] == "pay 100"
            assert np.array_equal(loaded["numbers"], value["numbers"])
        file.write_bytes(whole)
    assert refused > 100


def change_metadata(manifest):
    manifest["content"]["metadata"]["to"] = "mallory"


def swap_places(manifest):
    manifest["layout"]["stores"].reverse()


def name_another_key(manifest):
    manifest["signatures"][0]["key"] = BOB_PUB.public_bytes_raw().hex()


def malform_records(manifest):
    (good,) = manifest["signatures"]
    changes = {"scheme": "rsa"}, {"key": 5}, {"signature": "zz"}, {"signature": "0" * 128}
    manifest["signatures"] = [None, [], *(good | change for change in changes)]


def require_more(manifest):
    manifest["content"]["requires"] = ["teleportation"]


@pytest.mark.parametrize(
    "forge", [change_metadata, swap_places, name_another_key, malform_records, require_more]
)
def test_a_manifest_with_a_mended_digest_is_refused(tmp_path, forge):
    archiver.dump([np.zeros(9), np.ones(9)], tmp_path, sign_with=ALICE)
    with forged_manifest(tmp_path) as manifest:
        forge(manifest)
    with pytest.raises(SignatureError):
        archiver.load(tmp_path, signed_by=[ALICE_PUB, BOB_PUB])


def test_a_key_that_stands_twice_in_a_manifest_changes_nothing(tmp_path):
    archiver.dump(1, tmp_path, sign_with=ALICE, metadata={"to": "bob"})
    file = tmp_path / "manifest.json"
    body = file.read_bytes().partition(b",")[2][:-1]

    file.write_bytes(seal(body + b',"format":{"any":"thing"},"metadata":{"to":"eve"}}'))
    with archiver.open(tmp_path, signed_by=ALICE_PUB) as archive:
        assert (archive.version, archive.metadata) == ("2.0", {"to": "bob"})
    for forged in (body + b',"content":{}}', body.replace(b'"2.0"', b'"9.9.9"', 1) + b"}"):
        file.write_bytes(seal(forged))
        with pytest.raises(SignatureError):
            archiver.open(tmp_path, signed_by=ALICE_PUB)


def test_a_record_of_an_unknown_scheme_is_passed_over_and_kept(tmp_path):
    archiver.dump(1, tmp_path, sign_with=ALICE)
    with forged_manifest(tmp_path) as manifest:
        manifest["signatures"].insert(0, {"scheme": "future"})
    sign(tmp_path, BOB)
    assert archiver.load(tmp_path, signed_by=ALICE_PUB) == 1
    assert b'[{"scheme":"future"},' in (tmp_path / "manifest.json").read_bytes()


def test_a_signature_over_weak_digests_does_not_count(tmp_path):
    archiver.dump(1, tmp_path)
    with forged_manifest(tmp_path) as manifest:
        content = json.dumps(manifest["content"], separators=(",", ":")).encode()
        message = f"archiver content signature 1\n{blake3.blake3(content).hexdigest()}".encode()
        record = {"key": ALICE_PUB.public_bytes_raw().hex(), "signature": ALICE.sign(message).hex()}
        manifest["signatures"] = [{"scheme": "ed25519", **record}]
    with pytest.raises(SignatureError, match="is not valid"):
        archiver.load(tmp_path, signed_by=ALICE_PUB)


def test_another_stream_is_refused_before_it_can_run(tmp_path):
    archiver.dump(1, tmp_path / "a", sign_with=ALICE)
    forge_stream(tmp_path / "a", b"cos\nmkdir\n(V%s\ntR." % bytes(tmp_path / "ran"))
    with pytest.raises(SignatureError, match="changed after it was signed"):
        archiver.load(tmp_path / "a", signed_by=ALICE_PUB, trusted=True)
    assert not (tmp_path / "ran").exists()


def test_whatever_has_no_signature_is_refused(tmp_path):
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(1))
    (tmp_path / "plain.gz").write_bytes(gzip.compress(pickle.dumps(1)))
    (tmp_path / "empty").touch()
    np.savez(tmp_path / "arrays.npz", BIG[:3])
    archiver.dump(1, tmp_path / "unsigned")
    old = ("tc64_plain", "tc64_bare_sframe", "tc64_assembled_zip.zip")
    for path in (*tmp_path.iterdir(), *(GRAPHLAB / name for name in old)):
        with pytest.raises(SignatureError, match=path.name):
            archiver.load(path, signed_by=ALICE_PUB, trusted=True)
    with pytest.raises(SignatureError):
        archiver.loads(pickle.dumps(1), signed_by=ALICE_PUB)
    with pytest.raises(archiver.ArchiveNotFoundError):
        archiver.load(tmp_path / "absent", signed_by=ALICE_PUB)


@pytest.mark.parametrize("option", [{"mmap": True}, {"verify": False}])
def test_options_that_would_skip_the_check_are_refused(path, option):
    archiver.dump(BIG, path, sign_with=ALICE)
    with archiver.open(path, signed_by=ALICE_PUB) as archive:
        for load in (
            lambda: archive.load(**option),
            lambda: archiver.load(path, signed_by=ALICE_PUB, **option),
            lambda: archiver.Unpickler(path, signed_by=ALICE_PUB, **option),
        ):
            with pytest.raises(ValueError, match="cannot be used with signed_by"):
                load()
    assert np.array_equal(archiver.load(path, **option), BIG)


def test_a_signature_grants_no_trust():
    data = archiver.dumps(Config(), sign_with=ALICE)
    with pytest.raises(archiver.UntrustedError):
        archiver.loads(data, signed_by=ALICE_PUB)
    assert type(archiver.loads(data, signed_by=ALICE_PUB, trusted=[Config])) is Config


def test_signing_an_unsigned_archive_keeps_what_it_holds(path):
    with archiver.Pickler(path, metadata={"loss": float("inf")}, compression="zstd") as pickler:
        pickler.dump(STATE)
        pickler.dump(np.empty(0))
    part = None if path.is_file() else big_part(path).stat().st_ino

    assert sign(path, ALICE) and not sign(path, ALICE)

    with archiver.Unpickler(path, signed_by=ALICE_PUB) as unpickler:
        assert is_state(unpickler.load()) and unpickler.load().size == 0
    with archiver.open(path) as archive:
        assert archive.metadata == {"loss": float("inf")}
        assert sum(store.stored_nbytes for store in archive.stores) < BIG.nbytes / 2
    if part:
        assert big_part(path).stat().st_ino == part and len(list(path.glob("w-*"))) == 1


def test_signing_writes_the_parts_where_some_cannot_be_linked(tmp_path, monkeypatch):
    archiver.dump(STATE, tmp_path)
    link = os.link
    monkeypatch.setattr(
        os, "link", lambda a, b, **k: link(a, b if "pickle_archive" not in a else "/", **k)
    )
    sign(tmp_path, ALICE)
    assert is_state(archiver.load(tmp_path, signed_by=ALICE_PUB))


def test_a_damaged_archive_is_not_signed(tmp_path):
    archiver.dump(STATE, tmp_path)
    flip(big_part(tmp_path), 5)
    before = (tmp_path / "manifest.json").read_bytes()
    with pytest.raises(archiver.CorruptArchiveError):
        sign(tmp_path, ALICE)
    assert (tmp_path / "manifest.json").read_bytes() == before


def test_signing_leaves_a_dump_that_came_meanwhile(path):
    archiver.dump("old", path)
    waiting = ["new"]

    def overwrite(done, total):
        if done and waiting:
            archiver.dump(waiting.pop(), path)

    with pytest.raises((archiver.ConflictError, archiver.ArchiveChangedError)):
        sign(path, ALICE, overwrite)
    assert archiver.load(path) == "new"


def test_a_zip_that_a_user_made_again_stays_signed_and_keeps_their_files(tmp_path):
    archiver.dump(STATE, tmp_path / "a", sign_with=ALICE)
    (tmp_path / "a/README").write_text("mine")
    again = shutil.make_archive(tmp_path / "again", "zip", tmp_path, "a")
    assert is_state(archiver.load(again, signed_by=ALICE_PUB))
    with pytest.raises(ValueError, match="would lose a/README"):
        sign(again, BOB)
    assert zipfile.Path(again, "a/README").read_text() == "mine"


def test_two_signers_at_once_lose_no_signature(place, monkeypatch):
    """Each is held after its last check until the other has come as far, or has given up."""
    place.dump(np.arange(10.0), sign_with=CAROL)
    check, checked = in_place._check_unchanged, threading.Barrier(2)

    def check_and_wait(*args):
        check(*args)
        with contextlib.suppress(threading.BrokenBarrierError):
            checked.wait(0.5)

    def try_to_sign(key):
        with contextlib.suppress(archiver.ConflictError, archiver.ArchiveChangedError):
            return sign(place.url, key) and key

    monkeypatch.setattr(in_place, "_check_unchanged", check_and_wait)
    with ThreadPoolExecutor(2) as threads:
        signers = list(filter(None, threads.map(try_to_sign, [ALICE, BOB])))
    assert signers
    for key in (*signers, CAROL):
        assert place.load(signed_by=key.public_key()).sum() == 45
    assert not [name for name in place.backend.files() if name.endswith(".tmp")]
