"""Extraction writes only inside its target, and all or nothing, whatever the index says."""

import errno
import itertools
import json
import os
import random

import pytest

import archiver
from archiver import CorruptArchiveError, Folder, PathInUseError
from archiver.codecs.folders import extracting
from tests.codecs.folders.trees import exactly, forge, held, make, page
from tests.helpers import MIB, forged_manifest, round_trip

ESCAPES = {
    "up": [("../x", b"1")],
    "up from a folder": [("a/", None), ("a/../../x", b"1")],
    "a folder named ..": [("../", None), ("../x", b"1")],
    "absolute": [("{outside}/x", b"1")],
    "dot": [("./", None), ("./x", b"1")],
    "empty": [("", b"1")],
    "root": [("/", None)],
    "two slashes": [("a/", None), ("a//x", b"1")],
    "zero byte": [("a\0b", b"1")],
    "lone surrogate": [("\ud800", b"1")],
    "two spellings": [("é", b"1"), ("\udcc3\udca9", b"2")],
    "twice": [("a", b"1"), ("a", b"2")],
    "unsorted": [("b", b"1"), ("a", b"2")],
    "no parent": [("a/x", b"1")],
    "file as parent": [("a", b"1"), ("a/x", b"1")],
    "file with a slash": [("a/", b"1")],
    "folder without a slash": [("a", None)],
    "file and folder": [("a", b"1"), ("a/", None)],
    "link up": [("a", "..")],
    "link up from a folder": [("a/", None), ("a/b", "../../outside")],
    "absolute link": [("a", "{outside}")],
    "empty link": [("a", "")],
    "link with a zero byte": [("a", "b\0")],
    "through a link": [("a", "."), ("a/x", b"1")],
    "link and folder": [("a", "."), ("a/", None), ("a/b", "..")],
    "chain of links": [("a", "."), ("b", "a/..")],
    "chain in another case": [("A", "."), ("b", "a/..")],
    "too deep": [("a/" * n, None) for n in range(1, 203)],
    "too long": [("a" * 5000, b"1")],
}


@pytest.fixture
def area(tmp_path):
    return make(tmp_path / "area", {"outside/x": b"theirs", "used/mine": b"mine"})


@pytest.mark.parametrize("entries", ESCAPES.values(), ids=ESCAPES)
def test_a_forged_name_or_link_is_refused(tmp_path, area, entries):
    text = json.dumps(page(entries)).replace("{outside}", str(area / "outside"))
    folder, before = archiver.load(forge(tmp_path / "a", [json.loads(text)])), held(area)
    for target in ("new", "used", "new/and/deep"):
        with pytest.raises(CorruptArchiveError, match="index of a folder is malformed"):
            folder.extract(area / target, force=True)
        assert held(area) == before
    with pytest.raises(CorruptArchiveError):
        list(folder)
    with pytest.raises(archiver.ArchiveError, match="malformed"):
        archiver.dumps(folder)


GOOD = [page([("a", b"1"), ("b", "a")]), page([("c/", None), ("c/d", b"11")])]
CONTENTS = [["a", 1, 0, 1, 1], ["c/", 1, 1, 0, 2]]


@pytest.mark.parametrize(
    ("first", "contents"),
    [
        *(({key: value}, CONTENTS) for key in GOOD[0] for value in (None, [], {}, "ff", [[], []])),
        ({"sizes": [2, -1]}, CONTENTS),
        ({"sizes": [0, 1]}, CONTENTS),
        ({"sizes": [2**70, 0]}, CONTENTS),
        ({"sizes": [True, 0]}, CONTENTS),
        ({"mtimes": [10**40, 0]}, CONTENTS),
        ({"kinds": "?l"}, CONTENTS),
        ({"names": ["a", "c/d"]}, CONTENTS),
        ({}, CONTENTS[::-1]),
        ({}, CONTENTS[:1]),
        ({}, {"a": 1, "b": 2}),
        ({}, [["A", 1, 0, 1, 1], CONTENTS[1]]),
        ({}, [["a", 1, 0, 1, 2], ["c/", 1, 1, 0, 1]]),
        ({}, [["a", 1, 0, 1, 2**40], CONTENTS[1]]),
        ({}, [["a", 2**70, 0, 1, 1], CONTENTS[1]]),
    ],
)
def test_an_index_that_does_not_add_up_is_refused(tmp_path, first, contents):
    folder = archiver.load(forge(tmp_path / "a", [GOOD[0] | first, GOOD[1]], contents, b"111"))
    for use in (len, dict, lambda folder: folder.extract(tmp_path / "out")):
        with pytest.raises(CorruptArchiveError, match="malformed"):
            use(folder)
    assert os.listdir(tmp_path) == ["a"]


def test_the_record_of_the_store_is_checked(tmp_path):
    path = forge(tmp_path / "a", GOOD, CONTENTS)
    assert archiver.load(path) == {"a": b"1", "b": b"1", "c/d": b"11"}
    for meta in ({}, *({"version": 1, "data_chunks": n} for n in (-1, 4, "1")), {"version": 2}):
        with forged_manifest(path) as manifest:
            manifest["content"]["stores"][0]["meta"] = meta
        is_newer = meta.get("version") == 2
        with pytest.raises(archiver.UnsupportedVersionError if is_newer else CorruptArchiveError):
            archiver.load(path)


def test_no_random_tree_of_links_leads_outside(tmp_path):
    rng, extracted = random.Random(0), 0
    for number in range(150):
        entries = dict.fromkeys(["d/", "d/d/"])
        for name in rng.sample(["a", "b", "d/a", "d/b", "d/d/a", "d/d/b"], 3):
            entries[name] = "/".join(rng.choices(["..", ".", "a", "b", "d"], k=rng.randint(1, 3)))
        folder = archiver.load(forge(tmp_path / "a", [page(sorted(entries.items()))]))
        try:
            folder.extract(out := tmp_path.resolve() / f"{number}")
        except CorruptArchiveError:
            continue
        extracted += 1
        assert all(os.path.realpath(out / name).startswith(str(out)) for name in entries)
    assert 30 < extracted < 120


def test_links_that_multiply_are_resolved_once_each(tmp_path):
    links = [(f"{n:02}", "/".join([f"{n + 1:02}"] * 9)) for n in range(30)]
    path = forge(tmp_path / "a", [page([*links, ("30", "."), ("x", b"1"), ("y", "00/x")])])
    assert list(archiver.load(path)) == ["x", "y"]


@pytest.mark.parametrize(
    "files",
    [
        {"README": b"1", "readme": b"2"},
        {"README": b"", "readme": bytes(9 * MIB)},
        {"A/x": b"1", "a/y": b"2"},
        {"A": "b", "a/x": b"1", "b": None},
    ],
)
def test_names_that_collide_on_the_file_system_are_refused(tmp_path, monkeypatch, files):
    def ignoring_case(call, position):
        def run(*args, **options):
            args = [*args]
            if isinstance(args[position], bytes) and b"/new/" in args[position]:
                start, middle, end = args[position].partition(b"/new/")
                args[position] = start + middle + end.lower()
            return call(*args, **options)

        return run

    folder = round_trip(Folder(make(tmp_path / "source", files)))
    for name, position in {"open": 0, "mkdir": 0, "utime": 0, "symlink": 1}.items():
        monkeypatch.setattr(os, name, ignoring_case(getattr(os, name), position))
    with pytest.raises(archiver.RefusedError, match=r"(?i)'(readme|a/?)' .* collides"):
        folder.extract(tmp_path / "out")
    assert os.listdir(tmp_path) == ["source"]


def test_the_names_that_windows_does_not_allow():
    bad = ["a\\..\\b", "c:x", "a:stream", "NUL", "a/com1.txt", "a./b", "a ", ".. ", ".../", "a?"]
    good = ["a/b.txt", "../a", "./a", "..", ".hidden", "a b/", "console", "com10", "a..b", ""]
    assert [name for name in bad + good if extracting._NOT_ON_WINDOWS.search(name)] == bad


NEW = {"a": b"new", "d/b": b"new", "d/e/c": b"new", "link": "a", "z": b"new"}


def test_nothing_is_replaced_without_force_and_other_files_stay(tmp_path):
    folder = round_trip(Folder(make(tmp_path / "source", NEW)))
    out = make(tmp_path / "out", {"d/mine": b"mine", "z": "broken"})
    before = exactly(out)
    with pytest.raises(PathInUseError, match=r"out/z exists.*force=True"):
        folder.extract(out)
    assert exactly(out) == before
    folder.extract(out, force=True)
    assert held(out) == held(tmp_path / "source") | {"d/mine": b"mine"}

    with pytest.raises(PathInUseError, match="this is a file"):
        folder.extract(out / "a", force=True)
    with pytest.raises(PathInUseError, match="other/a: this is a folder"):
        folder.extract(make(tmp_path / "other", {"a/mine": b"mine"}), force=True)


def test_links_in_the_target_are_replaced_and_never_followed(tmp_path, area):
    folder = round_trip(Folder(make(tmp_path / "source", NEW)))
    out = make(area / "out", {"a": "../outside/x", "d": "../outside"})
    os.link(area / "outside/x", out / "z")
    folder.extract(out, force=True)
    assert held(out) == held(tmp_path / "source") and held(area / "outside") == {"x": b"theirs"}


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
@pytest.mark.parametrize("target", ["new/deep", "used"])
def test_a_failure_at_any_step_leaves_the_target_as_it_was(tmp_path, monkeypatch, target, error):
    def failing(call):
        def run(*args, **options):
            if next(calls) == step:
                raise error
            return call(*args, **options)

        return run

    folder = round_trip(Folder(make(tmp_path / "source", NEW)))
    area = make(tmp_path / "area", {"used/a": b"old", "used/d/b": b"old", "used/z": b"old"})
    before = held(area)
    for name in ("mkdir", "write", "utime", "symlink", "rename"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for step in itertools.count():  # noqa: B007
        calls = itertools.count()
        try:
            folder.extract(area / target, force=True)
            break
        except (archiver.StorageError, KeyboardInterrupt):
            assert held(area) == before
    assert step > 15 and held(area / target) == held(tmp_path / "source")


def test_damage_names_the_files_and_leaves_no_tree(tmp_path):
    files = {"a": b"1" * MIB, "b": b"2" * MIB}
    archiver.dump(Folder(make(tmp_path / "source", files)), tmp_path / "a")
    (part,) = (p for p in (tmp_path / "a").glob("w-*/*") if p.read_bytes() == files["b"])
    part.write_bytes(b"3" * MIB)
    folder = archiver.load(tmp_path / "a")
    for use in (lambda: folder["b"], folder.open("b").read, lambda: folder.extract(tmp_path / "x")):
        with pytest.raises(CorruptArchiveError, match=r"fails its digest\. That affects 'b'"):
            use()
    assert folder["a"] == files["a"] and sorted(os.listdir(tmp_path)) == ["a", "source"]
