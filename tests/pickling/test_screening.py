"""The screen before the C unpickler changes nothing in what a pickle loads as."""

import io
import pickle
import pickletools
import random

import pytest

import archiver
from archiver.pickling.parse import screening


def random_value(rng, depth=3):
    size = rng.choice([0, 1, 3, 100, 101, 255, 256, 600, 70_000])
    if not depth or not rng.randrange(4):
        noise = bytes(rng.choices(b"\x85\x86rpQt.\n\x95\xff", k=min(size, 600)))
        noise = noise.ljust(size, b"r")
        numbers = [rng.getrandbits(rng.choice([8, 16, 31, 3000])) for _ in range(20)]
        floats = [rng.random() for _ in range(rng.randrange(30))]
        return rng.choice([None, noise, noise.decode("latin-1"), bytearray(noise), numbers, floats])
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(6))]
    return rng.choice([items, tuple(items), {(n, (n,)): item for n, item in enumerate(items)}])


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("block_bytes", [7, 512])
def test_pickles_load_wherever_the_blocks_end(protocol, block_bytes, monkeypatch):
    monkeypatch.setattr(screening, "_FIRST_BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(screening, "_BLOCK_BYTES", 4 * block_bytes)
    rng = random.Random(protocol)
    values = [random_value(rng) for _ in range(8)]
    data = b"".join(pickle.dumps(value, protocol) for value in values)
    with archiver.Unpickler(io.BytesIO(data)) as unpickler:
        assert list(unpickler) == values


@pytest.mark.parametrize("protocol", [0, 2])
def test_the_memo_grows_with_the_pickle(protocol):
    value = [[] for _ in range(140_000)]
    loaded = archiver.loads(pickle.dumps([value, value[-1]], protocol))
    assert loaded[0] == value
    assert loaded[1] is loaded[0][-1]


def test_a_pickle_that_is_cut_anywhere_is_refused():
    data = pickletools.optimize(pickle.dumps([(1, "a" * 120), b"b", 2.5, range(2)], 2))
    for size in range(1, len(data)):
        with pytest.raises(archiver.CorruptArchiveError):
            archiver.loads(data[:size])


def test_a_frame_that_outlasts_its_pickle_is_refused():
    with pytest.raises(archiver.CorruptArchiveError, match="middle of a frame"):
        archiver.loads(b"\x80\x04\x95\3\0\0\0\0\0\0\0N.")


@pytest.mark.parametrize("stream", [b"NQ.", b"N\x85Q.", b")Q.", b"Pa\n.", b"NQNQ."])
def test_a_streams_own_persistent_id_is_not_taken_for_the_screens(stream):
    with pytest.raises(archiver.CorruptArchiveError, match="kept apart"):
        archiver.loads(stream)
