"""Every case comes back exactly, from an archive that was moved and whose sources are gone."""

import shutil
import tempfile

import pytest

import archiver
from tests.fidelity.cases import CASES
from tests.helpers import archive_bytes

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("name", CASES)
def test_case_is_exact(name, compression, container, tmp_path, monkeypatch):
    case = CASES[name]
    sources, written, moved = tmp_path / "sources", tmp_path / "written", tmp_path / "moved"
    sources.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(tempfile, "tempdir", str(sources))
        original = case.make()
    archiver.dump(original, written, format=container, compression=compression, durable=False)
    shutil.rmtree(sources)
    written.rename(moved)

    case.check(case.make(), original)
    case.check(case.make(), archiver.load(moved, trusted=True))
    with archiver.open(moved) as archive:
        names = archive.untrusted()
    assert (not names) == case.data_only
    if not any(name.startswith("cloudpickle.") for name in names):
        case.check(case.make(), archiver.load(moved, trusted=names))
    assert case.max_bytes is None or len(archive_bytes(moved)) <= case.max_bytes
