"""Check the order of syncs on a model of a disk, which may drop whatever has not been synced."""

import os
import stat
import threading

import pytest

import archiver
from tests.container.generations import generation, number_of

pytestmark = pytest.mark.quick


class Disk:
    """Follows a real folder, and knows which of its bytes and entries are durable.

    A file's bytes are durable as of its last fsync, and a folder's entries as of the folder's. An
    entry that has changed since may or may not have reached the disk, each one independently.
    """

    def __init__(self, root):
        self.root = root
        self.data, self.entries, self.held, self.moments = {}, {}, [], []
        for path in (root, *root.rglob("*")):
            self.sync(path)

    def sync(self, path):
        if path.is_dir():
            self.entries[path.stat().st_ino] = self.listing(path)
        else:
            self.data[path.stat().st_ino] = path.read_bytes()

    def listing(self, folder):
        found = {}
        for path in folder.iterdir():
            self.held.append(os.open(path, os.O_RDONLY))  # So that no inode number is reused.
            status = path.stat()
            found[path.name] = status.st_ino, stat.S_ISDIR(status.st_mode)
        return found

    def note_moment(self):
        folders = [self.root, *(path for path in self.root.rglob("*") if path.is_dir())]
        live = {folder.stat().st_ino: self.listing(folder) for folder in folders}
        self.moments.append((dict(self.data), dict(self.entries), live))

    def crashes(self, moment):
        """Yield what a power cut could leave: no pending entry, all, or each alone in or out."""
        data, durable, live = moment
        pending = {
            (folder, name)
            for folder, now in live.items()
            for name in {*now, *durable.get(folder, ())}
            if now.get(name) != durable.get(folder, {}).get(name)
        }
        singles = [{change} for change in pending]
        for landed in [set(), pending, *singles, *(pending - single for single in singles)]:

            def tree(folder, landed=landed):
                entries = dict(durable.get(folder, {}))
                entries.update({n: live[folder].get(n) for f, n in landed if f == folder})
                return {
                    name: tree(entry[0]) if entry[1] else data.get(entry[0], b"")
                    for name, entry in entries.items()
                    if entry
                }

            yield tree(self.root.stat().st_ino)


def write_tree(tree, folder):
    folder.mkdir()
    for name, content in tree.items():
        if isinstance(content, dict):
            write_tree(content, folder / name)
        else:
            (folder / name).write_bytes(content)


def outcomes_of_power_cuts(tmp_path, name, overwrite, **options):
    """Return what loads after a cut at any moment of a dump, and after one when it has returned."""
    root = tmp_path / "disk"
    root.mkdir()
    if overwrite:
        archiver.dump(generation(0), root / name)
    disk, one_at_a_time = Disk(root), threading.Lock()

    def watched(function):
        def call(target, *args):
            with one_at_a_time:
                function(target, *args)
                if function.__name__ == "fsync":
                    disk.sync(type(root)(os.readlink(f"/proc/self/fd/{target}")))
                disk.note_moment()

        return call

    with pytest.MonkeyPatch.context() as patch:
        for function in (os.fsync, os.replace, os.unlink, os.rmdir, os.mkdir):
            patch.setattr(os, function.__name__, watched(function))
        archiver.dump(generation(1), root / name, **options)
    disk.note_moment()
    for fd in disk.held:
        os.close(fd)

    tried = []

    def outcome(tree):
        for known, result in tried:
            if known == tree:
                return result
        write_tree(tree, folder := tmp_path / f"cut-{len(tried)}")
        try:
            result = number_of(archiver.load(folder / name))
        except archiver.ArchiveError as error:
            result = type(error).__name__
        tried.append((tree, result))
        return result

    by_moment = [{outcome(tree) for tree in disk.crashes(moment)} for moment in disk.moments]
    return set().union(*by_moment), by_moment[-1]


def test_a_power_cut_during_an_overwrite_leaves_old_or_new(tmp_path, path):
    during, after = outcomes_of_power_cuts(tmp_path, path.name, overwrite=True)
    assert (during, after) == ({0, 1}, {1})


def test_a_first_dump_is_durable_with_the_folders_that_it_made(tmp_path, path):
    during, after = outcomes_of_power_cuts(tmp_path, f"new/deeper/{path.name}", overwrite=False)
    assert (during, after) == ({"ArchiveNotFoundError", 1}, {1})


def test_the_model_loses_a_dump_that_is_not_durable(tmp_path, path):
    _, after = outcomes_of_power_cuts(tmp_path, path.name, overwrite=True, durable=False)
    assert "CorruptArchiveError" in after
