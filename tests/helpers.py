import json
import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import xxhash

import archiver
from archiver.storage.local import LocalStorage

ROOT = Path(__file__).parent.parent
MIB = 1 << 20


def python(script, *args, executable=sys.executable, check=True, env=None, **options):
    """Run a script, or a file, in a new process that imports this checkout."""
    source = [script] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
    env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
    command = [executable, *source, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=500, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


def pytest_in_child(file, folder, env=None):
    """Run the tests of one file in a new process."""
    options = "-q", "-p", "no:cacheprovider", "--basetemp", folder / "inner"
    script = "import sys, pytest; sys.exit(pytest.main())"
    done = python(script, file, *options, env=env, cwd=ROOT, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def round_trip(obj, **options):
    return archiver.loads(archiver.dumps(obj), **options)


def archive_bytes(path):
    files = [path] if path.is_file() else sorted(p for p in path.rglob("*") if p.is_file())
    return b"".join(file.read_bytes() for file in files)


def records(archive):
    """Return an open archive's stores as its manifest has them, with metadata and chunks."""
    return archive._contents.manifest.stores


def digest(data):
    return xxhash.xxh3_128_hexdigest(data)


@contextmanager
def forged_manifest(folder):
    """Edit a directory's manifest as a hostile writer would: with its digest made right again."""
    file = folder / "manifest.json"
    manifest = json.loads(file.read_bytes())
    del manifest["digest"]
    yield manifest
    body = json.dumps(manifest, separators=(",", ":")).encode()[1:]
    file.write_bytes(b'{"digest":"xxh3-128:%s",%s' % (digest(body).encode(), body))


def forge_stream(folder, stream):
    """Put another pickle stream into a directory that holds one dump."""
    with forged_manifest(folder) as manifest:
        part = manifest["layout"]["parts"][manifest["layout"]["stream"][0][0]]
        (folder / part[0]).write_bytes(stream)
        part[1] = manifest["content"]["dumps"][0]["stream_end"] = len(stream)
        manifest["content"]["stream"] = [[len(stream), digest(stream)]]


@contextmanager
def bytes_read():
    """Count, in a list's only item, the bytes that the local back end hands over."""
    total, real_open = [0], LocalStorage.open

    def counting_open(self, path):
        source = real_open(self, path)
        read_into = source.read_into

        def counting_read(offset, buffers):
            total[0] += sum(map(len, buffers))
            read_into(offset, buffers)

        source.read_into = counting_read
        return source

    with mock.patch.object(LocalStorage, "open", counting_open):
        yield total
