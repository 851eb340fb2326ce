"""`keygen`, `sign`, `verify --signed-by`, and the signers in `info`."""

import stat
import subprocess

import numpy as np
import pyarrow as pa
import pytest

import archiver
from tests.helpers import forged_manifest
from tests.keys import BOB

pytestmark = pytest.mark.quick


def test_a_key_is_made_and_signs_an_archive(cli, tmp_path):
    made = cli("keygen", "alice").stdout
    secret = (tmp_path / "alice.key").read_bytes()
    assert stat.S_IMODE((tmp_path / "alice.key").stat().st_mode) == 0o600
    fingerprint = subprocess.check_output(["ssh-keygen", "-lf", "alice.pub"], text=True).split()[1]
    assert fingerprint in made
    assert "never replaced" in cli.error("keygen", "alice")
    assert (tmp_path / "alice.key").read_bytes() == secret

    state = {"w": np.arange(9), "t": pa.table({"a": [1]}), "b": bytes(1 << 17)}
    archiver.dump(state, "plain.zip")
    archiver.dump(state, "model", sign_with=BOB)
    refusal = cli("verify", "model", "--signed-by", "alice.pub", status=1).stdout
    assert refusal.startswith("refused") and f"not signed by {fingerprint}" in refusal
    assert fingerprint in cli("sign", "model", "--key", "alice.key").stdout
    assert f"signed by {fingerprint}" in cli("verify", "model", "--signed-by", "alice.pub").stdout
    assert cli("diff", "plain.zip", "model").stdout == "no differences\n"
    _, alice = cli.json("info", "model")["signers"]
    line = (tmp_path / "alice.pub").read_text().strip()
    assert alice == {"fingerprint": fingerprint, "key": line, "valid": True}

    with forged_manifest(tmp_path / "model") as manifest:
        manifest["content"]["metadata"]["approved"] = True
    assert f"{fingerprint}  INVALID" in cli("info", "model").stdout


def test_keygen_makes_both_files_or_neither(cli, tmp_path):
    (tmp_path / "alice.pub").write_text("another")
    assert "alice.pub exists" in cli.error("keygen", "alice")
    assert [file.name for file in tmp_path.iterdir()] == ["alice.pub"]
