"""A `Folder` is saved exactly, and loads as a lazy mapping."""

import errno
import io
import os
import pickle
import random
import shutil
import socket
import threading
import zipfile
from pathlib import Path

import pytest
import torch

import archiver
from archiver import Folder
from tests.codecs.folders.trees import NOT_UTF_8, exactly, held, make, make_random, readable
from tests.helpers import MIB, bytes_read, round_trip

LARGE = random.Random(0).randbytes(MIB + 1) * 41


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.quick), *range(1, 16)])
def test_random_trees_come_back_exactly(tmp_path, seed):
    root = make_random(tmp_path / "source", seed)
    first, second = tmp_path / ("a", "a.zip")[seed % 2], tmp_path / "b"
    compression = (None, None, "zstd")[seed % 3]
    archiver.dump({"x": [Folder(root)]}, first, compression=compression, durable=False)
    archiver.dump(archiver.load(first)["x"][0], second, durable=False)

    expected = readable(root)
    for number, folder in enumerate(
        [Folder(root), archiver.load(second), round_trip(Folder(root))]
    ):
        assert type(folder) is Folder and dict(folder) == expected
        assert (list(folder), len(folder)) == (sorted(expected), len(expected))
        folder.extract(tmp_path / f"out{number}")
        assert exactly(tmp_path / f"out{number}") == exactly(root)


def test_every_back_end_serves_a_pickled_folder(tmp_path, place):
    files = {f"{n}": bytes([n]) * 300_000 for n in range(5)} | {NOT_UTF_8: b"1"}
    place.dump(Folder(make(tmp_path / "source", files)))
    folder = pickle.loads(pickle.dumps(place.load()))
    folder.extract(tmp_path / "out")
    assert dict(folder) == files == held(tmp_path / "out")


def test_it_is_a_read_only_mapping_of_files(tmp_path):
    root = make(tmp_path / "source", {"a/b": b"1", "empty": None, "to a": "a", "loop": "loop"})
    first, second = round_trip([folder := Folder(root), folder])
    assert first is second and first == {"a/b": b"1"} and first[Path("a/b")] == b"1"
    for key in ("", "a", "a/", "empty", "to a", "loop", "./a/b", "/a/b", "a/b/", 1, None):
        assert key not in first
        with pytest.raises(KeyError, match="has no file"):
            first[key]
    with pytest.raises(TypeError):
        first["c"] = b""
    assert dict(round_trip(Folder(root / "empty"))) == {}


def test_a_large_file_is_read_in_pieces(tmp_path, path):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as inner:
        inner.writestr("name", "text")
    root = make(tmp_path / "source", {"a": b"1", "large": LARGE, "z.zip": packed.getvalue()})
    archiver.dump(Folder(root), path, durable=False)
    rng = random.Random(0)
    with bytes_read() as count, archiver.load(path).open("large") as file:
        assert file.seek(-5, os.SEEK_END) == len(LARGE) - 5 and file.read() == LARGE[-5:]
        assert count[0] < 2 * MIB and not file.writable()
        for size in (1, 9000, 9 * MIB, 17 * MIB, 50 * MIB):
            file.seek(start := rng.randrange(20 * MIB))
            assert file.read(size) == LARGE[start : start + size]
            assert file.tell() == min(start + size, len(LARGE))
    assert zipfile.ZipFile(archiver.load(path).open("z.zip")).read("name") == b"text"
    archiver.load(path).extract(tmp_path / "out")
    assert exactly(tmp_path / "out") == exactly(root)


def test_an_index_of_many_pages_is_read_a_page_at_a_time(tmp_path):
    files = {f"{n % 7}/{n:0240}": b"%d" % n for n in range(3000)}
    archiver.dump(Folder(make(tmp_path / "source", files)), tmp_path / "a", durable=False)
    with bytes_read() as count:
        folder = archiver.load(tmp_path / "a")
        assert (len(folder), folder[f"3/{10:0240}"]) == (3000, b"10")
    assert count[0] < 200_000
    assert dict(folder) == files
    archiver.load(tmp_path / "a").extract(tmp_path / "out")
    assert readable(tmp_path / "out") == files


class Images(torch.utils.data.Dataset):
    def __init__(self, folder):
        self.folder, self.names = folder, list(folder)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, number):
        return self.folder[self.names[number]]


@pytest.mark.filterwarnings("ignore")
def test_data_loader_workers_read_it(tmp_path, path):
    files = {f"{n:02}": bytes([n]) * 100_000 for n in range(20)}
    archiver.dump(Folder(make(tmp_path / "source", files)), path, durable=False)
    images = Images(archiver.load(path))
    loader = torch.utils.data.DataLoader(images, None, num_workers=2, collate_fn=bytes)
    assert list(loader) == list(files.values())


def test_a_folder_whose_archive_is_replaced_says_so(tmp_path, path):
    archiver.dump(Folder(make(tmp_path / "source", {"a": b"1"})), path)
    archiver.dump(folder := archiver.load(path), path, metadata={"again": True})
    assert archiver.load(path) == {"a": b"1"}
    archiver.dump(None, path)
    with pytest.raises(archiver.ArchiveChangedError):
        pickle.loads(pickle.dumps(folder))["a"]


def test_an_archive_inside_the_folder_does_not_hold_itself(tmp_path, path):
    make(tmp_path, {"a": b"1"})
    for _ in range(2):
        archiver.dump(Folder(tmp_path), path)
        archiver.load(path).extract(tmp_path / "out")
        assert held(tmp_path / "out") == {"a": b"1"}
        shutil.rmtree(tmp_path / "out")


@pytest.mark.parametrize(
    ("exclude", "left_out"),
    [
        ("*.tmp", {"a.tmp", "raw/b.tmp"}),
        (["raw"], {"raw/b.tmp", "raw/c", "d/raw"}),
        (["raw/"], {"raw/b.tmp", "raw/c"}),
        (["/raw", "./a.*"], {"raw/b.tmp", "raw/c", "a.tmp"}),
        (iter(["d/r?w"]), {"d/raw"}),
    ],
)
def test_exclude(tmp_path, exclude, left_out):
    files = dict.fromkeys(["a.tmp", "raw/b.tmp", "raw/c", "d/raw"], b"")
    assert files.keys() - round_trip(Folder(make(tmp_path, files), exclude=exclude)) == left_out


def test_links_that_leave_and_come_back_are_made_relative(tmp_path):
    root = tmp_path / "source"
    make(root, {"a/b": b"1", "a/whole": f"{root}/a/b", "back": "../source/a", "odd": "a/../a/b"})
    round_trip(Folder(root)).extract(tmp_path / "out")
    expected = {"a": None, "a/b": b"1", "a/whole": "b", "back": "a", "odd": "a/b"}
    assert held(tmp_path / "out") == expected


def test_links_that_point_outside_are_refused_or_followed(tmp_path):
    make(tmp_path, {"blobs/1": b"weights", "blobs/more/2": "../1"})
    links = {"model": "../blobs/1", "more": "../blobs/more", "same": "own", "cached": "cache/3"}
    root = make(tmp_path / "snapshot", {"own": b"1", "cache/3": b"3", **links})
    with pytest.raises(archiver.UnpicklableError, match=r"snapshot/mo\w+: .*follow_links=True"):
        archiver.dumps(Folder(root))
    round_trip(Folder(root, follow_links=True, exclude="cache/")).extract(tmp_path / "out")
    followed = {"model": b"weights", "more": None, "more/2": b"weights", "cached": b"3"}
    assert held(tmp_path / "out") == {"own": b"1", "same": "own", **followed}


@pytest.mark.parametrize(("target", "cause"), [("..", "leads back"), ("../gone", "to nothing")])
def test_a_link_that_cannot_be_followed_is_named(tmp_path, target, cause):
    root = make(tmp_path / "source", {"bad": target})
    with pytest.raises(archiver.UnpicklableError, match=f"source/bad.*{cause}"):
        archiver.dumps(Folder(root, follow_links=True))


def test_what_is_not_a_file_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(make(tmp_path / "source", {"null": os.devnull}))
    os.mkfifo("pipe")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    kinds = {"null": "a device", "pipe": "a named pipe", "socket": "a socket"}
    for name, what in kinds.items():
        with pytest.raises(archiver.UnpicklableError, match=rf"\[0\]: .*/{name}: this is {what}"):
            archiver.dumps([Folder(".", exclude=kinds.keys() - {name}, follow_links=True)])


@pytest.mark.parametrize("content", [b"", b"1"])
def test_an_unreadable_file_is_named(tmp_path, monkeypatch, content):
    def refusing(path, *args, real=os.open, **options):  # Permissions do not stop root.
        if os.fsdecode(path).endswith("secret"):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, *args, **options)

    root = make(tmp_path / "source", {"secret": content})
    monkeypatch.setattr(os, "open", refusing)
    with pytest.raises(archiver.ArchiveError, match="secret: cannot read this: Permission"):
        archiver.dump(Folder(root), tmp_path / "a")
    assert os.listdir(tmp_path) == ["source"]


def _replace(path):
    status, _ = path.stat(), path.with_name("new").write_bytes(b"two")
    os.utime(path.with_name("new"), ns=(0, status.st_mtime_ns))
    path.with_name("new").replace(path)


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_bytes(b"two"),
        lambda path: path.write_bytes(b"longer"),
        lambda path: path.write_bytes(b""),
        lambda path: (path.unlink(), os.mkfifo(path)),
        Path.unlink,
        _replace,
    ],
)
def test_a_file_that_changes_during_the_dump_is_named(tmp_path, path, change):
    class Changes:
        def __reduce__(self):
            change(root / "log")
            return int, ()

    root = make(tmp_path / "source", {"log": b"one"})
    os.utime(root / "log", (0, 0))
    archiver.dump("old", path)
    with pytest.raises(archiver.StorageError, match="source/log: this changed"):
        archiver.dump([Folder(root), Changes()], path)
    assert archiver.load(path) == "old"


def test_bad_arguments(tmp_path):
    class Special(Folder):
        pass

    for path in ("memory://folder", b"bytes", None, ""):
        with pytest.raises(archiver.UsageError):
            Folder(path)
    with pytest.raises(archiver.UsageError, match="patterns"):
        Folder(tmp_path, exclude=[1])
    make(tmp_path, {"file": b"", "deep/" * 202: None})
    causes = {"file": "not a folder", "gone": "no such folder", "deep": "more than 200 deep"}
    for name, cause in causes.items():
        with pytest.raises(archiver.UnpicklableError, match=cause):
            archiver.dumps(Folder(tmp_path / name))
    with pytest.raises(archiver.UnpicklableError, match="subclass"):
        archiver.dumps(Special(tmp_path))


def _parts(archive):
    return {file.stat().st_ino: file.stat().st_size for file in Path(archive).glob("w-*/*")}


def _new_bytes(archive, base):
    return sum(size for inode, size in _parts(archive).items() if inode not in _parts(base))


def test_new_files_and_new_times_leave_most_parts_as_they_were(tmp_path):
    rng, old, new = random.Random(0), tmp_path / "old", tmp_path / "new"
    files = {f"{n:04}": rng.randbytes(rng.randrange(10_000, 70_000)) for n in range(600)}
    archiver.dump(Folder(root := make(tmp_path / "source", files)), old, durable=False)
    make(root, {"0000a": b"1" * 40_000, "0300a": b"2" * 40_000, "0450": b"changed"})
    for file in root.iterdir():
        os.utime(file, (1, 1))
    archiver.dump(Folder(root), new, base=old, durable=False)

    assert _new_bytes(new, old) < 3 * MIB < sum(_parts(new).values()) / 7
    assert len(_parts(new)) < len(files) / 6
    shutil.rmtree(old)
    assert archiver.load(new) == readable(root)


def test_a_background_save_reads_files_later_and_reuses_the_unchanged(tmp_path, monkeypatch):
    def noting(fd, size, real=os.read):
        threads.add(threading.current_thread())
        return real(fd, size)

    root = make(tmp_path / "source", {"a.json": b"1", "frozen": LARGE, "state": b"1"})
    threads = set()
    monkeypatch.setattr(os, "read", noting)
    with archiver.Checkpoints(tmp_path / "run", durable=False) as run:
        run.save(1, Folder(root), background=True).result()
        make(root, {"a.json": b"longer", "state": b"2"})
        run.save(2, Folder(root), background=True)
    assert threads and threading.current_thread() not in threads
    assert _new_bytes(run.path(2), run.path(1)) < 1000
    assert run.load() == readable(root)
