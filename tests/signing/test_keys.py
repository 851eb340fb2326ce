"""The forms that a key argument takes, and what is said of a wrong one."""

import os
import shutil
import subprocess
import sys

import pytest

import archiver
from tests.keys import ALICE, ALICE_PUB, BOB, CAROL

pytestmark = pytest.mark.quick

SSH = "ssh-keygen -q -t ed25519 -a 1 -C alice@example -f id -N"
OPENSSL = "openssl genpkey -algorithm ed25519 -out id"
OPENSSL_PUBLIC = "openssl pkey -in id -pubout -out id.pub -passin pass:sesame"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ARCHIVER_PASSPHRASE", raising=False)


def run(command):
    if not shutil.which(tool := command.split()[0]):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {tool}")
    subprocess.run(command, shell=True, check=True)


def passes(private, public):
    return archiver.loads(archiver.dumps(7, sign_with=private), signed_by=public) == 7


@pytest.mark.parametrize("command", [f"{SSH} ''", f"{OPENSSL} && {OPENSSL_PUBLIC}"])
def test_keys_of_other_tools_work(command, tmp_path, monkeypatch):
    run(command)
    monkeypatch.setenv("KEYS", str(tmp_path))
    monkeypatch.setenv("ARCHIVER_PASSPHRASE", "meant for another key")
    assert passes("$KEYS/id", tmp_path / "id.pub")


@pytest.mark.parametrize(
    "command", [f"{SSH} sesame", f"{OPENSSL} -aes256 -pass pass:sesame && {OPENSSL_PUBLIC}"]
)
def test_a_passphrase_comes_from_the_environment_or_the_terminal(command, monkeypatch):
    run(command)
    with pytest.raises(ValueError, match=r"has a passphrase.*ARCHIVER_PASSPHRASE"):
        passes("id", "id.pub")
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("getpass.getpass", lambda prompt: "sesame")
    assert passes("id", "id.pub")
    monkeypatch.setenv("ARCHIVER_PASSPHRASE", "barley")
    with pytest.raises(ValueError, match="passphrase is wrong"):
        passes("id", "id.pub")
    monkeypatch.setenv("ARCHIVER_PASSPHRASE", "sesame")
    assert passes("id", "id.pub")


def test_a_file_may_list_several_public_keys(tmp_path):
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    ssh = Encoding.OpenSSH, PublicFormat.OpenSSH
    pem = Encoding.PEM, PublicFormat.SubjectPublicKeyInfo
    for forms in ((ssh, ssh), (pem, pem), (ssh, pem)):
        keys = [key.public_key().public_bytes(*form) for key, form in zip((ALICE, BOB), forms)]
        (tmp_path / "team").write_bytes(b"\r\n\n".join([b"# the team", *keys]))
        assert passes(ALICE, "team") and passes(BOB, "team")
        with pytest.raises(archiver.SignatureError):
            passes(CAROL, "team")


def test_a_wrong_key_is_explained_and_nothing_is_written(tmp_path):
    run(f"{SSH} '' && ssh-keygen -q -t ecdsa -f ec -N '' && head -c 150 id > cut && touch empty")
    secret = (tmp_path / "id").read_text()
    for key, complaint in [
        ("absent", "absent: cannot read the key"),
        ("id.pub", "not a private key"),
        ("cut", "damaged"),
        ("ec", "expected an Ed25519 private key"),
        (ALICE_PUB, "expected an Ed25519 private key"),
        (False, "not bool"),
        (secret, "not its text"),
        (secret.encode(), "not bytes"),
    ]:
        with pytest.raises(archiver.ArchiveError, match=complaint) as caught:
            archiver.dump(1, "archive", sign_with=key)
        assert secret.splitlines()[1] not in str(caught.value)
        assert not (tmp_path / "archive").exists()
    for key, complaint in [
        ([], "names no key"),
        ("", "cannot read the key"),
        ("empty", "not a public key"),
        ("id", "this is a private key"),
        ("ec.pub", "expected an Ed25519 public key"),
        (ALICE, "expected an Ed25519 public key"),
        ([ALICE_PUB, None], "not NoneType"),
        (False, "not bool"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            passes(ALICE, key)


def test_without_cryptography_a_signed_archive_loads_and_keys_name_the_extra(monkeypatch):
    data = archiver.dumps(7, sign_with=ALICE)
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.asymmetric", None)
    assert archiver.loads(data) == 7
    for use in (lambda: passes("id", None), lambda: archiver.loads(data, signed_by="id.pub")):
        with pytest.raises(ImportError, match=r"object-archiver\[signing\]"):
            use()
