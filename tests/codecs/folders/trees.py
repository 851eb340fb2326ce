"""Make folders for tests, and describe them without archiver."""

import json
import os
import random
import stat
import tempfile
from itertools import accumulate
from pathlib import Path

import archiver
from tests.helpers import digest, forged_manifest

NOT_UTF_8 = os.fsdecode(b"caf\xe9 \xff.txt")
_NAMES = ["a", "a.b", "a b", "a-", "a0", "A", "é", "\\", "\n", "-", "~", "$HOME", ".x", NOT_UTF_8]


def make(root, files):
    """Write bytes as a file, text as a link to it, and None as a folder."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir(exist_ok=True)
        elif isinstance(content, str):
            path.symlink_to(content)
        else:
            path.write_bytes(content)
    return root


def make_random(root, seed):
    rng = random.Random(seed)
    root.mkdir()
    folders, paths = [root], []
    for _ in range(rng.randrange(60)):
        if os.path.lexists(path := rng.choice(folders) / rng.choice(_NAMES)):
            continue
        if (roll := rng.random()) < 0.25:
            path.mkdir()
            folders.append(path)
        elif roll < 0.4:
            path.symlink_to(os.path.relpath(rng.choice([*paths, root, root / "gone"]), path.parent))
        else:
            path.write_bytes(rng.randbytes(rng.choice([0, 1, 100, 100, 5000, 300_000, 800_000])))
            path.chmod(rng.choice([0o644, 0o755]))
        paths.append(path)
    for path in paths:
        os.utime(path, ns=(0, rng.randrange(-(10**17), 4 * 10**18)), follow_symlinks=False)
    return root


def _walk(root):
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            yield path.relative_to(root).as_posix(), path


def held(root):
    """The inverse of `make`."""
    return {
        name: os.readlink(p) if p.is_symlink() else None if p.is_dir() else p.read_bytes()
        for name, p in _walk(root)
    }


def exactly(root):
    """Return all that a dump keeps."""
    stats = {name: path.lstat() for name, path in _walk(root)}
    return held(root), {n: (s.st_mtime_ns, s.st_mode & stat.S_IXUSR) for n, s in stats.items()}


def readable(root):
    """Return the mapping that a `Folder` should be."""
    return {name: path.read_bytes() for name, path in _walk(root) if path.is_file()}


def page(entries):
    """Return a page of an index, as `docs/format.md` has it. Contents are as for `make`."""
    kinds = {bytes: "f", str: "l", type(None): "d"}
    return {
        "names": [name for name, _ in entries],
        "kinds": "".join(kinds[type(content)] for _, content in entries),
        "sizes": [len(content) if type(content) is bytes else 0 for _, content in entries],
        "mtimes": [0] * len(entries),
        "targets": [content for _, content in entries if type(content) is str],
    }


def forge(path, pages, contents=None, data=None):
    """Write an archive of a folder with any index, and with all its digests right."""
    contents = contents or [
        [each["names"][0], *map(each["kinds"].count, "fdl"), sum(each["sizes"])] for each in pages
    ]
    data = data or b"1" * sum(sum(each["sizes"]) for each in pages)
    chunks = [data] * bool(data) + [json.dumps(each).encode() for each in (*pages, contents)]
    with tempfile.TemporaryDirectory() as empty:
        archiver.dump(archiver.Folder(empty), path, durable=False)
    with forged_manifest(path) as manifest:
        layout, (store,) = manifest["layout"], manifest["content"]["stores"]
        (path / (name := f"{layout['write_id']}/99.bin")).write_bytes(b"".join(chunks))
        *starts, size = accumulate(map(len, chunks), initial=0)
        layout["stores"] = [[[len(layout["parts"]), start] for start in starts]]
        layout["parts"].append([name, size])
        store["chunks"] = [[len(chunk), digest(chunk)] for chunk in chunks]
        store["meta"]["data_chunks"] = int(bool(data))
    return path
