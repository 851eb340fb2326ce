"""fsspec's file systems, good and poor, and the URLs that lead to none."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem

import archiver
from archiver.checkpoints import Latest
from archiver.errors import MissingLibraryError, PathInUseError, StorageError, UsageError
from archiver.storage import generic
from tests.backends import NAMES
from tests.container.generations import generation, number_of

pytestmark = pytest.mark.quick


@pytest.fixture
def memory():
    root = f"memory://{uuid.uuid4().hex}"
    yield root
    fsspec.filesystem("memory").rm(root, recursive=True)


def serve(tmp_path, container, **methods):
    """Return a URL on a new file system, which is the local one with some methods changed."""
    scheme = f"test{uuid.uuid4().hex}"

    def strip(cls, path):
        return path.removeprefix(f"{scheme}://")

    members = {"protocol": scheme, "_strip_protocol": classmethod(strip), **methods}
    fsspec.register_implementation(scheme, type("Changed", (LocalFileSystem,), members))
    return f"{scheme}://{tmp_path}/{NAMES[container]}"


def test_threads_share_an_object_store(memory, container):
    def work(number):
        archiver.dump(generation(number), url, format=container)
        return number_of(archiver.load(url))

    url = f"{memory}/run[1]*"
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(work, range(12))) <= set(range(12))
    if container == "zip":
        assert len(fsspec.filesystem("memory").find(memory)) == 1


def test_a_file_url_is_a_local_path(path):
    archiver.dump(generation(1), f"file://{path}")
    for url in (path, f"file://{path}", f"file://localhost{path}"):
        assert number_of(archiver.load(url, mmap=True)) == 1


def refusing_mv(self, source, target):
    if self.exists(target):
        raise RuntimeError("the target exists")
    LocalFileSystem.mv(self, source, target)


def idle_mv(self, source, target):
    if not self.exists(target):
        LocalFileSystem.mv(self, source, target)


@pytest.mark.parametrize("mv", [fsspec.AbstractFileSystem.mv, refusing_mv, idle_mv])
def test_with_no_replace_a_new_archive_commits_and_an_overwrite_is_refused(tmp_path, container, mv):
    url = serve(tmp_path, container, mv=mv)
    archiver.dump(generation(1), url)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(PathInUseError, match="Dump to a new path"):
        archiver.dump(generation(2), url)

    assert sorted(tmp_path.rglob("*")) == before
    assert number_of(archiver.load(url)) == 1


def test_a_name_that_the_file_system_would_cut_is_refused(tmp_path):
    url = serve(tmp_path, "zip", _strip_protocol=staticmethod(lambda url: urlsplit(url).path))
    with pytest.raises(UsageError, match="cut the name"):
        archiver.dump(1, f"{url}#2")


def test_a_library_with_its_own_error_for_a_missing_file(tmp_path, container):
    def rm_file(self, path):
        if not self.exists(path):
            raise RuntimeError("550 No such file")
        LocalFileSystem.rm_file(self, path)

    url = serve(tmp_path, container, rm_file=rm_file)
    for number in (1, 2):
        archiver.dump(number, url)
    assert archiver.load(url) == 2


def test_resets_are_retried(tmp_path, container):
    seen = set()

    def cat_file(self, path, **span):
        if (key := (path, *span.values())) not in seen:
            seen.add(key)
            raise ConnectionResetError
        return LocalFileSystem.cat_file(self, path, **span)

    url = serve(tmp_path, container, cat_file=cat_file)
    archiver.dump(generation(1), url)
    assert number_of(archiver.load(url)) == 1 and seen


def test_a_librarys_error_is_ours_and_shows_no_secret(tmp_path):
    def info(self, path):
        raise RuntimeError(f"{self.storage_options['token']} was refused at /login?sig=quiet")

    url = serve(tmp_path, "zip", info=info)
    with pytest.raises(StorageError, match=r"\.\.\. was refused at /login\. "):
        archiver.load(url, storage_options={"token": "hush"})


def test_a_missing_library_is_named(monkeypatch):
    entry = {"class": "absentfs.FileSystem", "err": "Install absentfs"}
    monkeypatch.setitem(
        fsspec.available_protocols.__globals__["known_implementations"], "ab", entry
    )
    with pytest.raises(MissingLibraryError, match="Install absentfs"):
        archiver.load("ab://bucket/run")


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("nonsense://me:hush@place/run", "no back end serves the scheme 'nonsense'"),
        ("simplecache::memory://run", "chained"),
        (Path("s3://bucket/run"), "as a str"),
        ("file://", "takes a path"),
    ],
)
def test_urls_that_lead_nowhere(url, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=complaint) as caught:
        archiver.dump(1, url)
    assert "hush" not in str(caught.value) and not list(tmp_path.iterdir())


def test_a_copy_that_ends_late_keeps_its_source(memory, container, monkeypatch):
    """As on Azure, the target is empty at first."""
    cls, pending = type(fsspec.filesystem("memory")), {}
    real_copy, real_info = cls.cp_file, cls.info

    def cp_file(self, source, target):
        self.pipe_file(target, b"")
        pending[target] = source

    def info(self, path):
        found = real_info(self, path)
        if path in pending:
            real_copy(self, pending.pop(path), path)
        return found

    monkeypatch.setattr(cls, "cp_file", cp_file)
    monkeypatch.setattr(cls, "info", info)
    archiver.dump(1, url := f"{memory}/{NAMES[container]}")

    assert not pending and archiver.load(url) == 1


@pytest.fixture
def real_folders(tmp_path, monkeypatch):
    """The URL of a bucket whose folders outlive their files, as with a hierarchical namespace."""

    class Store(fsspec.AbstractFileSystem):
        protocol = scheme = f"test{uuid.uuid4().hex}"
        disk = DirFileSystem(str(tmp_path), LocalFileSystem(auto_mkdir=True))

    for name in ("info", "ls", "open", "cat_file", "cp_file", "rm_file", "rmdir"):
        setattr(Store, name, staticmethod(getattr(Store.disk, name)))
    fsspec.register_implementation(scheme := Store.scheme, Store)
    monkeypatch.setattr(generic, "_OBJECT_STORES", {scheme})
    (tmp_path / "bucket").mkdir()
    return f"{scheme}://bucket"


def test_pruned_steps_leave_no_folders(real_folders, tmp_path, container):
    checkpoints = archiver.Checkpoints(f"{real_folders}/run", keep=Latest(2), format=container)
    for number in range(6):
        checkpoints.save(number, number)
    assert sorted(os.listdir(tmp_path / "bucket/run")) == ["step-00000004", "step-00000005"]


def test_a_misspelt_bucket_is_not_a_fresh_start(real_folders):
    assert archiver.Checkpoints(f"{real_folders}/run").restore() is None
    with pytest.raises(StorageError, match="no bucket 'buckets'"):
        archiver.Checkpoints(f"{real_folders}s/run").restore()


def test_a_folder_that_cannot_be_listed_is_not_a_fresh_start(tmp_path):
    def ls(self, path, **options):
        raise FileNotFoundError(path)

    url = serve(tmp_path, "directory", ls=ls)
    assert archiver.Checkpoints(url).restore() is None
    archiver.Checkpoints(tmp_path / NAMES["directory"]).save(1, 1)
    with pytest.raises(StorageError, match="does not list it"):
        archiver.Checkpoints(url).restore()
