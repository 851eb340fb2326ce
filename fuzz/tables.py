"""Seeds, mutations and checks for the encoding of keys, and for the store of a Table."""

import atexit
import datetime as dt
import tempfile
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import cache
from uuid import UUID

import numpy as np

from archiver.checks import malformed
from archiver.tables import Session
from archiver.tables.encoding import keys
from fuzz import forging, memory

_MOMENT = dt.datetime(2020, 2, 29, 1)
_KEYS = [
    *(None, -1, 0.5, float("inf"), 2**53 + 1, -(10**400), Decimal("0.1"), Fraction(-22, 7)),
    *("", "a\0b", "\ud800", b"\0\xff", UUID(int=7), (), (1, ("a", None))),
    *(_MOMENT.date(), _MOMENT, _MOMENT.replace(tzinfo=dt.timezone.utc)),
]


@cache
def session():
    """A Table loads into the latest session, so this keeps it out of the user's own folder."""
    root = tempfile.TemporaryDirectory()
    started = Session(max_workers=1, root=root.name)
    atexit.register(root.cleanup)
    atexit.register(started.stop)
    return started


def objects():
    rows = [
        [(key, number) for number, key in enumerate(_KEYS)],
        [(number, [number, {"a": (0.5, b"b")}]) for number in range(-2, 3)],
        [(text, text) for text in ("", "a", "b", "é")],
        [("a", np.arange(2)), ("b", _MOMENT)],
    ]
    with tempfile.TemporaryDirectory() as root, Session(max_workers=1, root=root) as own:
        for pairs in rows:
            for partitions in (1, 2):
                yield own.parallelize(pairs, partitions, include_key=True)


def key_seeds():
    runs = [*([key] for key in _KEYS), _KEYS, [1, 2, 3], ["a", "b"]]
    return [{"keys": b"".join(map(keys.encode, run))} for run in runs]


def check_keys(data):
    """The decoder takes only what the encoder writes."""
    with malformed("keys", "the input"):
        decoded = keys.decode_all(data)
    assert b"".join(map(keys.encode, decoded)) == data
    assert b"".join(keys.encode_each(decoded)) == data
    assert [(type(key), key) for key in map(keys.canonical, decoded)] == [
        (type(key), key) for key in decoded
    ]


def change(files, mutator, donor):
    if "keys" in files:
        more = donor.get("keys", b"") if mutator.random() < 0.2 else b""
        files["keys"] = mutator.bytes(files["keys"] + more)
    elif mutator.random() < 0.25:
        forging.change_record(files, mutator, donor)
    else:
        record = forging.read_manifest(files)
        with suppress(*forging.NONSENSE):
            _change_first_block(files, record, mutator, donor)
        forging.write_manifest(files, record)


def _change_first_block(files, record, mutator, donor):
    """Change its keys or its values, at any length, and move the store to the end of its part."""
    store, (place,) = record["content"]["stores"][0], record["layout"]["stores"][0]
    (chunk,), part = store["chunks"], record["layout"]["parts"][place[0]]
    block = next(block for blocks in store["meta"]["partitions"] for block in blocks[:1])
    _, key_size, value_size, form = block
    data = files[part[0]][place[1] :][: chunk[0]]
    encoded, values = data[:key_size], data[key_size:][:value_size]
    if mutator.random() < 0.4:
        encoded = mutator.bytes(encoded)
    elif form == "plain":
        values = mutator.stream(values, forging.stream_of(donor))
    else:
        inner = memory.unzipped(values)
        mutator.choice([forging.change_stream, forging.change_manifest])(inner, mutator, inner)
        values = memory.zipped(inner)
    data = encoded + values + data[key_size + value_size :]
    block[1:3], chunk[0], place[1] = (len(encoded), len(values)), len(data), len(files[part[0]])
    files[part[0]] += data
    part[1] = len(files[part[0]])
