"""`archiver.register`, and codecs from entry points."""

import gc
import textwrap
from pathlib import Path

import numpy as np
import pytest

import archiver
from archiver.codecs.core.registered import REGISTERED
from tests.helpers import MIB, forged_manifest, python, round_trip


class Saved:
    def __init__(self, files):
        self.files = files

    def save(self, folder):
        Path(folder, "empty folder").mkdir()
        for name, data in self.files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data)

    @classmethod
    def load(cls, folder):
        root = Path(folder)
        assert (root / "empty folder").is_dir()
        files = [path for path in root.rglob("*") if path.is_file()]
        saved = cls({path.relative_to(root).as_posix(): path.read_bytes() for path in files})
        saved.folder = root
        return saved


@pytest.fixture(autouse=True)
def registered():
    archiver.register(Saved, save=Saved.save, load=Saved.load)
    yield
    REGISTERED.clear()


FILES = {"a/weights": np.random.default_rng(0).bytes(9 * MIB), "é b": b"1", "nothing": b""}


def test_a_folder_is_one_store_that_is_memoized_and_needs_trust(path):
    model = Saved(FILES)
    archiver.dump([model, model], path, compression="zstd")
    with pytest.raises(archiver.UntrustedError, match="Saved"):
        archiver.load(path)
    with archiver.open(path) as archive:
        assert [store.kind for store in archive.stores] == ["folder"]
        assert archive.outline()[0].type == f"{__name__}.Saved"
        first, second = archive.load(trusted=[Saved])
    assert first is second
    assert first.files == FILES

    folder = first.folder
    assert folder.is_dir()
    del first, second
    gc.collect()
    assert not folder.exists()


def test_loading_without_the_registration_says_so():
    data = archiver.dumps(Saved({"a": b"1"}))
    REGISTERED.clear()
    with pytest.raises(archiver.ArchiveError, match=r"archiver\.register\(Saved"):
        archiver.loads(data, trusted=True)


def test_a_subclass_that_comes_back_as_another_type_warns():
    class Special(Saved):
        pass

    with pytest.warns(UserWarning, match="Special was saved"):
        round_trip(Special({"a": b"1"}), trusted=[Saved])


def test_a_failing_save_names_its_place():
    with pytest.raises(archiver.UnpicklableError, match=r"Saved at \['model'\]"):
        archiver.dumps({"model": Saved({"a": "not bytes"})})


@pytest.mark.parametrize("name", ["../escaped", "{}/escaped", "a/../../escaped", "..\\escaped"])
def test_a_file_cannot_leave_its_folder(tmp_path, name):
    archiver.dump(Saved({"a": b"1"}), path := tmp_path / "a")
    with forged_manifest(path) as manifest:
        manifest["content"]["stores"][0]["meta"]["entries"] = {name.format(tmp_path): 1}
    with pytest.raises(archiver.CorruptArchiveError, match="leaves its folder"):
        archiver.load(path, trusted=True)


def test_a_codec_from_an_entry_point(tmp_path):
    (tmp_path / "grids.py").write_text(
        textwrap.dedent("""
        import threading, numpy

        class Grid:
            def __init__(self, cells):
                self.cells, self.lock = list(cells), threading.Lock()

        def reduce_grid(grid):
            return Grid, (numpy.array(grid.cells),)
        """)
    )
    (info := tmp_path / "grids-1.5.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: grids\nVersion: 1.5\n")
    (info / "entry_points.txt").write_text("[archiver.codecs]\ngrids.Grid = grids:reduce_grid\n")
    script = """
        import archiver, grids
        archiver.dump(grids.Grid(range(4)), "a")
        archive = archiver.open("a")
        print(len(archive.stores), archive.untrusted(), sum(archive.load(trusted=grids.Grid).cells))
    """
    assert python(script, cwd=tmp_path).stdout == "1 ['grids.Grid'] 6\n"
    assert '"grids":["grids","1.5"]' in (tmp_path / "a" / "manifest.json").read_text()


def test_a_failure_elsewhere_does_not_save_the_folder_again():
    saves = []
    archiver.register(Saved, save=lambda *args: saves.append(Saved.save(*args)), load=Saved.load)
    with pytest.raises(archiver.UnpicklableError, match=r"generator at \[1\]"):
        archiver.dumps([Saved({"a": b"1"}), (n for n in ())])
    assert len(saves) == 1


class Watcher:
    pass


@pytest.mark.parametrize("enabled", [True, False])
def test_registered_functions_run_with_the_collector_as_the_caller_set_it(tmp_path, enabled):
    seen = []

    def save(obj, folder):
        seen.append(gc.isenabled())
        Path(folder, "file").write_text("x")

    def load(folder):
        seen.append(gc.isenabled())
        return Watcher()

    archiver.register(Watcher, save=save, load=load)
    (gc.enable if enabled else gc.disable)()
    try:
        archiver.loads(archiver.dumps([Watcher()]), trusted=[Watcher])
        with archiver.Checkpoints(tmp_path) as checkpoints:
            checkpoints.save(1, Watcher(), background=True)
        seen.append(gc.isenabled())
    finally:
        gc.enable()
        del REGISTERED[Watcher]
    assert seen == [enabled] * 4
