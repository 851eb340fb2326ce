"""The ways to store an archive, each against the ways to read one."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import archiver
from tests.codecs.folders.trees import make
from tests.fidelity.corpus import same
from tests.helpers import MIB
from tests.keys import ALICE, ALICE_PUB, BOB, BOB_PUB

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FILES = {"a/b": b"text" * MIB, "c": b""}
TABLE = pa.table({"id": np.arange(200_000), "half": np.arange(200_000) / 2})


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("is_signed", [False, True], ids=["unsigned", "signed"])
@pytest.mark.parametrize("is_encrypted", [False, True], ids=["plain", "encrypted"])
@pytest.mark.parametrize("backend", ["local", "s3"], indirect=True)
def test_an_update_is_copied_and_read_in_parts(
    place, tmp_path, is_encrypted, is_signed, compression
):
    writing = {
        "compression": compression,
        "durable": False,
        "sign_with": (is_signed and ALICE) or None,
    }
    writing["encrypt_to"] = BOB_PUB if is_encrypted else None
    reading = {"signed_by": ALICE_PUB if is_signed else None, "decrypt_with": BOB}
    weight = torch.arange(MIB, dtype=torch.float32).reshape(1024, -1).T
    state = {"w": weight, "files": archiver.Folder(make(tmp_path / "files", FILES)), "t": TABLE}
    archiver.dump(state, old := tmp_path / "old", **writing)
    archiver.dump({**state, "step": 2}, new := tmp_path / "new", base=old, **writing)
    parts = [part for part in new.rglob("*.bin") if part.stat().st_nlink > 1]
    assert len(parts) >= 3

    archiver.copy(old, place.url)
    has_base = place.container == "directory" or "://" not in place.url
    archiver.copy(new, place.url, base=place.url if has_base else None)

    archiver.load_into(target := torch.zeros(1024, 1024), place.url, select="w", **reading)
    assert torch.equal(target, weight)
    with archiver.open(place.url, **reading) as archive:
        lazy, files = archive.lazy(), archive.load(select="files")
        rows = archive.scan("t", filters=[("id", ">=", 199_998)]).read_all()
    same(weight[[3, 900]].tolist(), lazy["w"][[3, 900]].tolist())
    assert (lazy["step"], dict(files)) == (2, FILES) and rows.equals(TABLE[-2:])
