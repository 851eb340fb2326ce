"""What an encrypted archive hides, who can read it, and what becomes of one that is changed."""

import io
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import zipfile
from base64 import b64decode, b64encode
from pathlib import Path

import cloudpickle
import numpy as np
import pyrage
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

import archiver
from archiver import CorruptArchiveError, DecryptionError, SignatureError, UsageError
from archiver.container.encryption import envelope
from archiver.container.format import chunk_codec
from archiver.container.signing.keys import generate, private_key
from tests.encryption.planted import BULK, METADATA, WORD, assert_hidden, files_below, secret
from tests.fidelity.corpus import same
from tests.helpers import MIB, ROOT, bytes_read, forged_manifest, python, records
from tests.keys import ALICE, ALICE_PUB, BOB, BOB_PUB, CAROL, CAROL_PUB, sign
from tests.release.released_code import check_out_release

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SAMPLE = ROOT / "tests/release/samples/1.1/encrypted.zip"


@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "sign_with": ALICE}], ids=len)
def test_only_a_recipient_reads_it(place, options):
    place.dump(secret(), metadata=METADATA, encrypt_to=[BOB_PUB, CAROL_PUB], **options)
    assert_hidden(place.snapshot())
    signer = ALICE_PUB if options else None
    same(secret(), place.load(decrypt_with=[ALICE, CAROL], signed_by=signer))
    with place.open() as locked:
        locked.verify()
    with pytest.raises(DecryptionError, match=r"encrypted to SHA256:.*not encrypted to SHA256:"):
        place.load(decrypt_with=ALICE)


def test_without_a_key_every_look_raises(path):
    archiver.dump(secret(), path, encrypt_to=BOB_PUB)
    with archiver.open(path) as archive:
        assert archive.version == "2.0" and "encrypted" in repr(archive)
        looks = [archive.load, archive.outline, archive.lazy, archive.scan, archive.untrusted]
        looks += [lambda: archive.metadata, lambda: archive.stores, archive.dataset]
        looks += [
            lambda: archiver.load(path, trusted=True),
            lambda: archiver.Unpickler(path).load(),
        ]
        looks += [lambda: archiver.load_into({}, path), lambda: archiver.load(path, select="small")]
        for look in looks:
            with pytest.raises(DecryptionError) as raised:
                look()
            assert private_key(BOB).public.fingerprint in str(raised.value)


def test_parts_are_read_alone(path, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/a").write_bytes(BULK)
    large = np.arange(3 * MIB)
    state = {**secret(), "large": large, "files": archiver.Folder(tmp_path / "files")}
    archiver.dump(state, path, encrypt_to=BOB_PUB, metadata=METADATA, durable=False)
    with archiver.open(path, decrypt_with=BOB) as archive, bytes_read() as count:
        assert archive.metadata == METADATA
        assert archive.scan("table", filters=[(WORD, "=", WORD)]).read_all().num_rows == 3
        assert archive.load(select="small").tobytes() == BULK[:64] and count[0] < MIB
        lazy, files = archive.lazy("large"), archive.load(select="files")
        outline, keys = (
            archive.outline(),
            [c.secret.key for s in records(archive) for c in s.chunks],
        )
    assert pickle.loads(pickle.dumps(lazy))[-2:].tolist() == large[-2:].tolist()
    assert pickle.loads(pickle.dumps(files))["a"] == BULK
    same(large, archiver.load(path, select="large", mmap=True, decrypt_with=BOB))
    archiver.load_into(target := np.zeros_like(large), path, select="large", decrypt_with=BOB)
    same(large, target)
    kept = cloudpickle.dumps(outline) + archiver.dumps(files) + repr(records(archive)).encode()
    assert len(set(keys)) == len(keys) and not any(key in kept for key in keys)
    assert not any(repr(key)[2:-1].encode() in kept for key in keys)


def test_an_error_holds_no_key(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/a").write_bytes(BULK)
    archiver.dump(archiver.Folder(tmp_path / "files"), tmp_path / "a", encrypt_to=BOB_PUB)
    with archiver.open(tmp_path / "a", decrypt_with=BOB) as archive:
        files, chunk = archive.load(), max(c for s in records(archive) for c in s.chunks)
    with (tmp_path / "a" / chunk.part).open("r+b") as part:
        part.write(bytes(99))
    with pytest.raises(CorruptArchiveError) as raised:
        files["a"]
    assert chunk.secret.key not in (data := pickle.dumps(raised.value))
    assert str(pickle.loads(data)) == str(raised.value)


def test_every_form_of_key(tmp_path):
    private, public, key = generate(str(tmp_path / "bob"))
    age = pyrage.x25519.Identity.generate()
    (tmp_path / "age.key").write_text(f"# public key: {age.to_public()}\r\n{age}\r\n")
    (tmp_path / "all").write_text(f"\ufeff# Us\r\n{age.to_public()}\r\n\r\n{key.text} bob@home\r\n")
    for to in ([public, age.to_public()], [key.text, str(age.to_public())], tmp_path / "all"):
        data = archiver.dumps(1, encrypt_to=to)
        for own in (private, age, tmp_path / "age.key"):
            assert archiver.loads(data, decrypt_with=own) == 1
    assert archiver.loads(archiver.dumps(1), decrypt_with=private) == 1

    secrets = [str(age), Path(private).read_text()]
    for to in ([], [None], private, tmp_path / "age.key", BOB, age, "age1" + "q" * 58, *secrets):
        with pytest.raises(UsageError) as raised:
            archiver.dumps(1, encrypt_to=to)
        assert not any(text[-60:-30] in str(raised.value) for text in secrets)
    for own in ([], public, BOB_PUB, tmp_path / "absent", *secrets):
        with pytest.raises(UsageError) as raised:
            archiver.loads(data, decrypt_with=own)
        assert not any(text[-60:-30] in str(raised.value) for text in secrets)


def test_several_dumps_and_none(path):
    with archiver.Pickler(path, encrypt_to=BOB_PUB) as pickler:
        pickler.dump(first := secret())
        pickler.dump([first, np.ones(3)])
    assert_hidden(files_below(path.parent))
    one, (again, _) = archiver.Unpickler(path, decrypt_with=BOB)
    assert one is again
    archiver.Pickler(path, encrypt_to=BOB_PUB).close()
    assert list(archiver.Unpickler(path, decrypt_with=BOB)) == []


@pytest.mark.parametrize("options", [{}, {"verify": False}], ids=len)
def test_no_flipped_bit_gives_a_wrong_object(options):
    state = {"a": np.arange(9), "b": np.zeros(99), "c": "text"}
    data = archiver.dumps(state, encrypt_to=BOB_PUB, compression="zstd")
    rng, refused = random.Random(0), 0
    for place in range(bool(options), len(data), 4):
        changed = bytearray(data)
        changed[place] ^= 1 << rng.randrange(8)
        try:
            same(state, archiver.loads(changed, decrypt_with=BOB, **options))
        except archiver.ArchiveError:
            refused += 1
    assert refused > len(data) / 8


def _swap(manifest, other):
    for chunks in (manifest["content"]["stores"][0]["chunks"], manifest["layout"]["stores"][0]):
        chunks.reverse()


def _drop(manifest, other):
    for chunks in (manifest["content"]["stores"][0]["chunks"], manifest["layout"]["stores"][0]):
        chunks.pop()


def _edit_inner(manifest, other):
    data = bytearray(b64decode(manifest["content"]["encrypted"]["data"]))
    data[20] ^= 1
    manifest["content"]["encrypted"]["data"] = b64encode(data).decode()


FORGERIES = {
    "swap": _swap,
    "drop": _drop,
    "inner": _edit_inner,
    "other's key": lambda ours, other: ours.update(recipients=other["recipients"]),
    "other's chunks": lambda ours, other: ours.update(
        recipients=other["recipients"],
        content={**other["content"], "stream": ours["content"]["stream"]},
    ),
    "time": lambda ours, other: ours["content"].update(created=other["content"]["created"]),
    "metrics": lambda ours, other: ours["content"].update(metrics={"loss": 0}),
    "half": lambda ours, other: ours["content"].update(requires=[]),
}


@pytest.mark.parametrize("forge", FORGERIES)
def test_a_forgery_with_right_digests_is_noticed(tmp_path, forge):
    for name in "ab":
        archiver.dump([np.zeros(8), np.ones(8)], tmp_path / name, encrypt_to=BOB_PUB, durable=False)
    with forged_manifest(tmp_path / "a") as manifest:
        FORGERIES[forge](manifest, json.loads((tmp_path / "b/manifest.json").read_bytes()))
    with pytest.raises(CorruptArchiveError):
        archiver.load(tmp_path / "a", decrypt_with=BOB, verify=False)


@pytest.mark.parametrize("is_signed_later", [False, True])
def test_a_signature_holds_against_one_who_can_forge_tags(tmp_path, monkeypatch, is_signed_later):
    key = None if is_signed_later else ALICE
    archiver.dump(np.zeros(8), tmp_path, encrypt_to=BOB_PUB, sign_with=key)
    sign(tmp_path, ALICE)
    same(np.zeros(8), archiver.load(tmp_path, decrypt_with=BOB, signed_by=ALICE_PUB))
    (part,) = tmp_path.rglob("*.bin")
    part.write_bytes(bytes(64) if is_signed_later else b"\1" * 64)
    decrypt = chunk_codec.cipher.decrypt_in_place
    forged = lambda data, secret: len(data) == 64 or decrypt(data, secret)  # noqa: E731
    monkeypatch.setattr(chunk_codec.cipher, "decrypt_in_place", forged)
    with pytest.raises(SignatureError):  # Even where the result passes the fast digest.
        archiver.load(tmp_path, decrypt_with=BOB, signed_by=ALICE_PUB)


def _inodes(folder):
    return {file.stat().st_ino for file in folder.rglob("*.bin") if file.stat().st_size >= MIB}


def test_a_base_is_reused_only_between_encrypted_archives(tmp_path):
    a, b, c, plain = (tmp_path / name for name in ("a", "b", "c", "plain"))
    archiver.dump(secret(), plain)
    archiver.dump(secret(), a, base=plain, encrypt_to=BOB_PUB)
    archiver.dump({**secret(), "new": 1}, b, base=a, encrypt_to=CAROL_PUB)
    assert len(_inodes(a)) == 2 and _inodes(a) == _inodes(b)
    envelope._own_keys.clear()  # As in a new process.
    with pytest.warns(UserWarning, match="written in full.*decrypt_with"):
        archiver.dump(secret(), c, base=b, encrypt_to=CAROL_PUB)
    archiver.dump(secret(), c, base=b, encrypt_to=ALICE_PUB, decrypt_with=CAROL)
    assert _inodes(c) == _inodes(a)
    with pytest.warns(UserWarning, match="plain is not encrypted, although its base"):
        archiver.dump(secret(), plain, base=c, decrypt_with=ALICE)
    same(secret(), archiver.load(plain))
    for folder in (plain, a, b):
        shutil.rmtree(folder)
    assert_hidden(files_below(tmp_path))
    same(secret(), archiver.load(c, decrypt_with=ALICE))


@pytest.mark.parametrize("backend", ["local", "s3"], indirect=True)
def test_copies(place, tmp_path):
    other, plain = place.backend.url(f"other-{place.name}"), tmp_path / "plain"
    archiver.dump(secret(), plain, compression="zstd", sign_with=CAROL)
    with pytest.warns(UserWarning, match="encrypted or decrypted does not have them"):
        archiver.copy(plain, place.url, encrypt_to=BOB_PUB, sign_with=ALICE, metadata=METADATA)
    archiver.copy(place.url, other)
    archiver.copy(other, tmp_path / "down", signed_by=ALICE_PUB, sign_with=CAROL)
    assert_hidden(place.snapshot())
    for signer in (ALICE_PUB, CAROL_PUB):
        same(secret(), archiver.load(tmp_path / "down", decrypt_with=BOB, signed_by=signer))
    for option in ({"compression": None}, {"metadata": METADATA}, {"encrypt_to": CAROL_PUB}):
        with pytest.raises(DecryptionError):
            archiver.copy(place.url, other, **option)

    with pytest.warns(UserWarning, match="does not have them"):
        archiver.copy(place.url, other, decrypt_with=BOB, encrypt_to=CAROL_PUB, compression=None)
    assert_hidden(place.snapshot())
    with pytest.raises(DecryptionError):
        archiver.load(other, decrypt_with=BOB)
    for key in (None, ALICE):
        archiver.copy(other, place.url, decrypt_with=CAROL, sign_with=key)
        same(secret(), place.load(signed_by=key and ALICE_PUB))
    with place.open() as archive:
        assert archive.metadata == METADATA


@pytest.mark.parametrize("backend", ["s3"], indirect=True)
def test_an_update_travels_without_a_key(backend, tmp_path):
    archiver.dump(secret(), tmp_path / "old", encrypt_to=BOB_PUB)
    archiver.dump([secret()], tmp_path / "new", encrypt_to=BOB_PUB, base=tmp_path / "old")
    archiver.copy(tmp_path / "old", backend.url("old"))
    archiver.copy(tmp_path / "new", backend.url("new"), base=backend.url("old"))
    for name in backend.files():
        if name.startswith("new") and len(backend.read(name)) >= MIB:
            backend.remove(name)  # So the copy can succeed only by its base.
    archiver.copy(backend.url("new"), tmp_path / "got", base=tmp_path / "old")
    same([secret()], archiver.load(tmp_path / "got", decrypt_with=BOB))


def test_a_reader_written_from_the_format_decrypts_the_sample(tmp_path):
    if not shutil.which("age") and os.environ.get("CI") != "true":
        pytest.skip("needs the age program, which scripts/fetch-age installs")
    (key := tmp_path / "key").write_bytes(private_key(BOB).openssh())
    reader = Path(__file__).with_name("independent_reader.py")
    stores = subprocess.check_output([sys.executable, reader, SAMPLE, key])
    assert stores == bytes(range(8)) + bytes(4000)
    loaded = archiver.load(SAMPLE, decrypt_with=BOB)
    assert [array.tobytes() for array in loaded] == [bytes(range(8)), bytes(4000)]


def test_the_first_release_asks_for_an_upgrade_and_removes_nothing(tmp_path):
    released, run = check_out_release(tmp_path), tmp_path / "run"
    with archiver.Checkpoints(run, encrypt_to=BOB_PUB) as checkpoints:
        checkpoints.save(1, secret())
    before = files_below(run)
    script = """
        import sys, archiver
        from archiver.checkpoints import Latest
        from archiver.cli import main
        assert archiver.__file__.startswith(sys.argv[1])
        steps = archiver.Checkpoints(sys.argv[2], keep=Latest(1))
        for read in (steps.restore, lambda: archiver.load(steps.path(1))):
            try:
                read()
            except archiver.UnsupportedVersionError as error:
                print(error)
        steps.prune()
        sys.argv[1:] = "gc", steps.path(1), "--older-than", "0"
        main()
    """
    done = python(script, released, run, cwd=released, check=False)
    assert done.stdout.count("needs encryption") == 2 and "Upgrade" in done.stderr, done
    assert files_below(run) == before


def test_a_stream_is_a_valid_zip():
    archiver.dump(secret(), file := io.BytesIO(), encrypt_to=BOB_PUB)
    assert_hidden({"": file.getvalue()})
    assert zipfile.ZipFile(file).testzip() is None


def age_key(raw):
    """Encode a public key in Bech32, as age does."""
    number, check = int.from_bytes(raw, "big") << 4, 1
    digits = [number >> shift & 31 for shift in range(255, -1, -5)]
    for digit in [3, 3, 3, 0, 1, 7, 5, *digits, *[0] * 6]:  # The first seven stand for "age".
        top, check = check >> 25, (check & 0x1FFFFFF) << 5 ^ digit
        for bit, term in enumerate((0x3B6A57B2, 0x26508E6D, 0x1EA119FA, 0x3D4233DD, 0x2A1462B3)):
            check ^= term * (top >> bit & 1)
    digits += [(check ^ 1) >> shift & 31 for shift in range(25, -1, -5)]
    return "age1" + "".join("qpzry9x8gf2tvdw0s3jn54khce6mua7l"[digit] for digit in digits)


def test_a_key_of_small_order_is_refused(tmp_path):
    prime, path = 2**255 - 19, tmp_path / "a"
    eighth = 325606250916557431795983626356110631294008115727848805560023387167927233504
    small = [0, 1, prime - 1, prime, prime + 1, 2**255]
    for u in (*small, eighth, pow(eighth, -1, prime)):
        with pytest.raises(UsageError, match="not a safe public key"):
            archiver.dump(1, path, encrypt_to=[BOB_PUB, age_key(u.to_bytes(32, "little"))])
    y = (eighth - 1) * pow(eighth + 1, -1, prime) % prime
    for number in (*small, y, prime - y, y + 2**255):
        key = Ed25519PublicKey.from_public_bytes(number.to_bytes(32, "little"))
        with pytest.raises(UsageError, match="not a safe public key"):
            archiver.dump(1, path, encrypt_to=key)
        with pytest.raises(UsageError, match="not a safe public key"):
            archiver.load(path, signed_by=key)
    assert not path.exists()
    archiver.dump(1, path, encrypt_to=age_key((9).to_bytes(32, "little")))
