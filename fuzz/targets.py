"""Each target: where its inputs start, how they change, and what is done with them.

An input is a packed folder. Whatever it holds, only an `ArchiveError` may come out.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import archiver
from fuzz import commands, encrypted, features, forging, graphlab, memory, sealed, seeds, tables
from fuzz.touching import touch
from tests.keys import BOB_PUB

_MOST_NODES = 40
_MOST_DUMPS = 4


class ContainerWriter(NamedTuple):
    seeds: Callable
    changes: list
    """Functions `(files, mutator, donor)`, where `donor` is the files of a seed."""
    use: Callable

    def mutate(self, data, mutator, seeds):
        # libFuzzer drops a seed that differs from another only in the libraries' code.
        files = memory.unpack(data if data and mutator.random() < 0.6 else mutator.choice(seeds))
        donor = memory.unpack(mutator.choice(seeds))
        for _ in range(mutator.choice([1, 1, 1, 2, 3])):
            mutator.choice(self.changes)(files, mutator, donor)
        return memory.pack(files)

    def run(self, data):
        """Return whether the input was taken."""
        try:
            self.use(memory.unpack(data))
        except archiver.ArchiveError:
            return False
        return True


def opened(files):
    if "file" in files:
        return archiver.open(io.BytesIO(files["file"]))
    if b'"table"' in files.get("manifest.json", b""):
        tables.session()
    is_encrypted = b'"recipients"' in files.get("manifest.json", b"")
    return memory.opened(files, decrypt_with=encrypted.IDENTITY if is_encrypted else None)


def _look(archive):
    pending = [archive.outline()]
    repr(pending[0])
    for node in islice(pending, _MOST_NODES):
        for fact in ("type", "dtype", "shape", "columns", "value", "nbytes"):
            with suppress(archiver.ArchiveError):
                getattr(node, fact)
        pending += [*node.children.values(), *node.attributes.values()]
        for key in (0, "a"):
            with suppress(archiver.ArchiveError):
                node[key]


def _each(*uses):
    def use(files):
        with opened(files) as archive:
            for each in uses[:-1]:
                with suppress(archiver.ArchiveError):
                    each(archive)
            uses[-1](archive)

    return use


def _describe(archive):
    return archive.metadata, archive.version, repr(archive.stores), archive.untrusted()


def _scan(archive):
    if any(store.kind in ("frame", "table") for store in archive.stores):
        for batch in islice(archive.scan(), _MOST_NODES):
            batch.validate(full=True)


def _select(archive):
    for key in ("a", 0, (0, "a")):
        with suppress(archiver.ArchiveError):
            archive.load(select=key)


def _change_file(files, mutator, donor):
    files["file"] = mutator.bytes(files.get("file", b""))


def _change_zip_record(files, mutator, donor):
    """Most of a zip is its members, so aim at the records that describe them."""
    data = files.get("file", b"")
    start = data.find(b"PK", mutator.randrange(max(len(data) - 600, 0), len(data) + 1))
    start = data.find(b"PK", mutator.randrange(len(data) + 1)) if mutator.random() < 0.3 else start
    files["file"] = mutator.in_place(data, max(start, 0), mutator.choice([46, 140]))


def _change_stream(files, mutator, donor):
    if "file" in files:
        files["file"] = mutator.stream(files["file"], forging.stream_of(donor))
    else:
        forging.change_stream(files, mutator, donor)


def _import(archive):
    archiver.loads(graphlab.imported(archive))


def _load(archive):
    touch(archive.load())


def _load_each(archive):
    """Some entries of the seed need trust or devices, and must not hide the others."""
    refusals, keys = [], [*islice(archive.outline().children, _MOST_NODES)]
    for key in keys:
        try:
            touch(archive.load(select=key))
        except archiver.ArchiveError as error:
            refusals.append(error)
    if refusals and len(refusals) == len(keys):
        raise refusals[0]


def _keys_or_table(files):
    if "keys" in files:
        tables.check_keys(files["keys"])
    else:
        _each(_describe, _scan, _load)(files)


_verify = archiver.Archive.verify
_ANY_CHANGE = [*[_change_stream] * 2, *[forging.change_record] * 2, forging.change_chunk]

TARGETS = {
    "manifest": ContainerWriter(
        seeds.containers,
        [*[forging.change_manifest] * 9, forging.change_chunk],
        _each(_describe, _verify, _look, _load),
    ),
    "encrypted": ContainerWriter(
        lambda: seeds.containers(encrypt_to=BOB_PUB),
        [forging.change_manifest, *[encrypted.change_inner] * 2],
        _each(_describe, _verify, _look, _load),
    ),
    "zip": ContainerWriter(
        seeds.zips, [_change_file, *[_change_zip_record] * 3], _each(_verify, _load)
    ),
    "outline": ContainerWriter(
        seeds.streams,
        [*[_change_stream] * 3, forging.change_record],
        _each(_describe, _look),
    ),
    "unpickler": ContainerWriter(seeds.streams, [_change_stream], _each(_select, _load)),
    "sealed": ContainerWriter(
        sealed.seeds, [*[sealed.change] * 7, forging.change_record], sealed.use
    ),
    "codecs": ContainerWriter(
        seeds.stores,
        [forging.change_record, forging.change_record, forging.change_chunk],
        _each(_scan, _load),
    ),
    "tables": ContainerWriter(
        lambda: [*tables.key_seeds(), *seeds.table_stores() * 2], [tables.change], _keys_or_table
    ),
    "graphlab": ContainerWriter(graphlab.seeds, [graphlab.change], _each(_look, _load, _import)),
    "ls": ContainerWriter(seeds.for_commands, _ANY_CHANGE, commands.ls),
    "show": ContainerWriter(seeds.for_commands, _ANY_CHANGE, commands.show),
    "diff": ContainerWriter(seeds.pairs, _ANY_CHANGE, commands.diff),
    "export": ContainerWriter(seeds.for_commands, _ANY_CHANGE, commands.export),
    "folder": ContainerWriter(
        features.folder_seeds,
        [*[features.change_index] * 6, forging.change_record, forging.change_chunk],
        features.use_folder,
    ),
    "safetensors": ContainerWriter(
        features.safetensors_seeds, [features.change_safetensors], features.use_safetensors
    ),
    "lazy": ContainerWriter(
        features.array_seeds, [*[forging.change_record] * 2, _change_stream], features.use_arrays
    ),
    "filters": ContainerWriter(
        features.frame_seeds,
        [*[features.change_statistics] * 3, forging.change_record],
        features.use_filters,
    ),
    "jax": ContainerWriter(
        lambda: [seeds.jax()],
        [*[forging.change_record] * 4, _change_stream],
        _each(_look, archiver.Archive.lazy, _load_each),
    ),
    "profiles": ContainerWriter(features.profile_seeds, _ANY_CHANGE, features.use_profiles),
}
