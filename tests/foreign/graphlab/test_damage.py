"""Old files have no checksums. Damage gives an error that names the file, or else some value."""

import re
import shutil
import sys
import zipfile
from random import Random

import pytest

import archiver
from archiver import CorruptArchiveError
from tests.foreign.graphlab import samples, writer
from tests.foreign.graphlab.samples import FOLDER
from tests.foreign.graphlab.writer import Block, Id, u64, write_archive, write_blocks
from tests.helpers import python


@pytest.mark.parametrize("name", ["tc64_frame", "sf21_assembled_multisegment", "sf21_bare_sframe"])
def test_each_file_that_is_cut_short_or_missing_is_named(name, tmp_path):
    old = samples.copied(name, tmp_path)
    for file, data in samples.files_of(old).items():
        # Nothing reads a frame's objects.bin, nor a segment that has no rows.
        is_unused_segment = file[-1].isdigit() and len(data) < 100
        if is_unused_segment or file.endswith(("version", "objects.bin")):
            continue
        for size in (0, len(data) // 2, len(data) - 2, None):
            (old / file).unlink() if size is None else (old / file).write_bytes(data[:size])
            if size is None and file == "dir_archive.ini":
                continue
            with pytest.raises(CorruptArchiveError, match=re.escape(file)):
                archiver.load(old)
        (old / file).write_bytes(data)


@pytest.mark.parametrize("suffix", [".0000", "objects.bin"])
def test_model_that_lacks_a_file_is_refused(suffix, tmp_path):
    old = samples.copied("tc64_assembled_model", tmp_path)
    file = next(old.glob(f"aade*/*{suffix}"))
    file.unlink()

    with pytest.raises(CorruptArchiveError, match=file.name):
        archiver.load(old)


def test_select_reaches_past_a_damaged_store(tmp_path):
    old = samples.copied("tc64_assembled_model", tmp_path)
    shutil.rmtree(next(old.glob("aade*")))

    with pytest.raises(CorruptArchiveError, match="aade"):
        archiver.load(old)
    assert archiver.load(old, select="training_rows").shape == (40, 3)


def test_zip_member_must_pass_its_checksum(tmp_path):
    path = samples.copied("sf21_assembled_zip.zip", tmp_path)
    info = next(info for info in zipfile.ZipFile(path).infolist() if info.filename.endswith("0000"))
    data = bytearray(path.read_bytes())
    data[info.header_offset + 2000] ^= 1
    path.write_bytes(data)

    with pytest.raises(CorruptArchiveError, match=info.filename):
        archiver.load(path)


@pytest.fixture
def outside(tmp_path):
    return writer.write_frame(tmp_path / "outside", {"a": (writer.INT, [1])}, Random(0))


@pytest.mark.parametrize("way", ["../../outside/", "{}/", "file://{}/", "..\\..\\outside\\"])
@pytest.mark.parametrize("index", ["dir_archive.ini", "m_0.frame_idx", "m_0.sidx"])
def test_index_cannot_lead_out_of_the_archive(index, way, outside, tmp_path):
    old = write_archive(tmp_path / "old", Id("SFrame", "s"))
    file = shutil.copytree(outside, old / "s") / index
    way = way.format(outside).replace("\\", "\\\\" if index.endswith("sidx") else "\\")
    file.write_text(file.read_text().replace("m_0", f"{way}m_0"))

    with pytest.raises(CorruptArchiveError, match=f"s/{index}.*leaves the archive"):
        archiver.load(old)


@pytest.mark.parametrize("kind", ["SFrame", "Model"])
@pytest.mark.parametrize("store", ["../outside", "s/../../outside", "{}", "link", ".", ""])
def test_id_cannot_lead_out_of_the_archive(store, kind, outside, tmp_path):
    old = write_archive(tmp_path / "old", Id(kind, store.format(outside)))
    (old / "link").symlink_to(outside)

    with pytest.raises(CorruptArchiveError, match="leaves the archive"):
        archiver.load(old)


def test_model_does_not_take_in_a_linked_file(outside, tmp_path):
    old = write_archive(tmp_path / "old", Id("Model", "m"))
    (old / "m").mkdir()
    (old / "m" / "state").symlink_to(outside / "m_0.sidx")

    with pytest.raises(CorruptArchiveError, match="m/state is a link"):
        archiver.load(old)


@pytest.mark.parametrize(
    ("reference", "cause"),
    [
        (Id("SCube", "s"), "unknown kind"),
        (Id(None, None), "never named"),
        (Id("SFrame", 5), "expected str"),
        (Id("SFrame", "s", []), "expected int"),
        (Id("SArray", "s"), "holds 'sframe'"),
    ],
)
def test_bad_id_is_refused(reference, cause, outside, tmp_path):
    outside.rename(tmp_path / "s")

    with pytest.raises(CorruptArchiveError, match=cause):
        archiver.load(write_archive(tmp_path, reference))


HUGE = 1 << 60
CONSTANT = b"\0" + writer.varint(HUGE)
BAD_BLOCKS = {
    "nested": (writer.LIST, b"\1\4" + (u64(1) + b"\x84") * 5000 + u64(0), 1),
    "items are called for": (writer.LIST, b"\1\4" + u64(HUGE), 1),
    "bytes are called for": (writer.IMAGE, b"\1\x08\0" + u64(1, 1, 1, 2, HUGE), 1),
    "out of range": (writer.VECTOR, b"\1\3" + CONSTANT, 16),  # The sum wraps to 0.
    "position is out": (writer.STR, b"\1\2\1\2\2a\0\2", 1),
    "cannot fit": (writer.INT, b"\1\0\0\0", 1 << 20),
    "too many values": (writer.INT, b"\1\7", HUGE),
    "unknown header": (writer.INT, b"\1\0\x20\0" + bytes(16), 1),
    "left over": (writer.INT, b"\1\0\0\0\0", 1),
    "column's type": (writer.INT, b"\1\1\0\0", 1),
    "past its items": (writer.LIST, b"\1\4" + u64(1) + b"\x89\0" + u64(1, HUGE, 1, 0, 1, 0), 1),
    "reaches past": (writer.LIST, b"\1\4" + u64(1) + b"\x89\0" + u64(1, 2, 1, 9, 2, 0, 0), 1),
    "Overflow": (writer.DATETIME, b"\1\6" + b"\x7f" * 7 + b"\x19\0\0\0\0", 1),
    "zone": (writer.DATETIME, b"\1\6" + bytes(7) + b"\x7f\0\0\0\0", 1),
    "microseconds": (writer.DATETIME, b"\1\6" + bytes(7) + b"\x19\0\0\0\1", 1),
}


@pytest.mark.parametrize("cause", BAD_BLOCKS)
def test_bad_block_fails_a_load_and_an_import(cause, tmp_path):
    code, data, rows = BAD_BLOCKS[cause]
    old = write_blocks(tmp_path / "old", {"c": code}, [[[Block(data, rows)]]])

    with pytest.raises(CorruptArchiveError, match=rf"m_0\.0000.*{cause}"):
        archiver.load(old)
    with pytest.raises(CorruptArchiveError, match=rf"m_0\.0000.*{cause}"):
        samples.imported(old, tmp_path / "new")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "stream", [b"\x80\2]r\xff\xff\xff\x7f", b"\x80\5\x96" + u64(1 << 34), b"\x80\4\x8e" + u64(HUGE)]
)
def test_stream_that_claims_gigabytes_is_only_cut_short(stream, tmp_path):
    with pytest.raises(CorruptArchiveError, match=r"pickle_archive.*EOFError"):
        archiver.load(write_archive(tmp_path, stream))


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
def test_mutated_samples_neither_hang_nor_crash_nor_fill_memory(tmp_path):
    done = python(FOLDER.parent / "mutate.py", tmp_path, 40)

    loaded, refused, growth_mib = map(int, done.stdout.split())
    assert min(loaded, refused) > 100
    assert growth_mib < 100
