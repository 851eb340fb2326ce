"""One count of depth covers any mix of values. What it lets through can be hashed and freed."""

import gc
import random
import threading
from collections import OrderedDict, defaultdict, deque
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import archiver
from tests import expendable
from tests.helpers import forge_stream, round_trip
from tests.test_limits import HOLDING_ARRAY, SUBARRAY, chain

# Each link makes a value of the one at memo index 0.
LINKS = {
    "tuple": b"h\0\x85",
    "slice": b"cbuiltins\nslice\nh\0\x85R",
    "list": b"]h\0a",
    "dict": b"}Nh\0s",
    "deque": b"ccollections\ndeque\n)Rh\0a",
    "deque of a list": b"ccollections\ndeque\n]h\0a\x85R",
    "defaultdict": b"ccollections\ndefaultdict\n)RNh\0s",
    "namespace": b"ctypes\nSimpleNamespace\n)R}Va\nh\0sb",
    "array": HOLDING_ARRAY,
    "dtype": b"carchiver.kinds\nnumpy_dtype\nVu1\n}Va\nh\0s\x86R",
}


def nested(*runs):
    """Return the opcodes for runs of links, each a name and a count. They leave the stack alone."""
    return b"".join((LINKS[name] + b"q\x000") * count for name, count in runs)


def stream(body):
    return b"\x80\x04Nq\x000" + body + b"h\0."


def is_refused(path):
    """Load, hash and free on a stack of half the usual size."""
    refused = []

    def load():
        try:
            value = archiver.load(path)
        except archiver.CorruptArchiveError as error:
            refused.append(str(error))
        else:
            with suppress(TypeError):
                hash(value)
            del value
            refused.append("")
        gc.collect(1)

    before = threading.stack_size(4 << 20)
    thread = threading.Thread(target=load)
    thread.start()
    threading.stack_size(before)
    thread.join()
    assert not refused[0] or "20,000 levels deep, which is archiver's limit" in refused[0]
    return bool(refused[0])


def refuses(data, tmp_path):
    (tmp_path / "a").write_bytes(data)
    return expendable.run(is_refused, tmp_path / "a")


@pytest.mark.parametrize("between", ["list", "namespace", "deque", "array", "dtype"])
def test_runs_add_up_through_any_value(between, tmp_path):
    assert refuses(stream(nested(("slice", 5300), (between, 1)) * 4), tmp_path)


@pytest.mark.parametrize("name", ["deque of a list", "array", "dtype"])
def test_the_deepest_that_loads_can_be_freed(name, tmp_path):
    assert not refuses(stream(nested((name, 1990))), tmp_path)
    assert refuses(stream(nested((name, 2010))), tmp_path)


def test_a_hash_goes_through_dtypes_and_tuples(tmp_path):
    titled = (
        b"carchiver.kinds\nnumpy_dtype\n(Vnames\n]Va\naVformats\n]Vu1\naVoffsets\n]K\0a"
        b"Vtitles\n]h\0aVitemsize\nK\1Valigned\n\x89Vbase\ncnumpy\nvoid\nd\x85Rq\x000"
    )
    assert refuses(stream((nested(("tuple", 7000)) + titled) * 3), tmp_path)


def test_random_mixes(tmp_path):
    choose = random.Random(0)
    for _ in range(3):
        runs = [(choose.choice([*LINKS]), choose.choice([1, 2, 30, 400])) for _ in range(40)]
        assert refuses(stream(nested(*runs, ("deque", 2001))), tmp_path)


@pytest.mark.parametrize(
    ("start", "end"), [(b"]", b"a"), (b"ccollections\ndefaultdict\n)R", b"Nh\0s")]
)
def test_runs_that_only_a_cycle_joins(start, end, tmp_path):
    """Each container holds the next one, and a run that leads to the one before it."""
    body = b"Nq\x010"
    for _ in range(9):
        body += start + b"h\1q\x000q\1" + nested(("deque", 300))
        body += b"h\0a" if end == b"a" else end + b"K\1"
    body += b"N" + (b"a" if end == b"a" else b"s") * 9
    assert refuses(b"\x80\x04" + body + b".", tmp_path)


def test_arrays_that_are_filled_from_the_outside_in(tmp_path):
    """The stream calls the setter as a function, and on a second view of each array."""
    count = 2100
    archiver.dump([np.empty(1, object) for _ in range(count)], tmp_path, durable=False)

    def array(number):
        return b"carchiver.kinds\nnumpy_objects\nM%b\x85R" % number.to_bytes(2, "little")

    fills = (
        b"carchiver.kinds\nnumpy_fill\n%b]%ba\x88\x86\x86Ra" % (array(n), array(n + 1))
        for n in range(count - 1)
    )
    forge_stream(tmp_path, b"\x80\x04]" + b"".join(fills) + b".")
    assert expendable.run(is_refused, tmp_path)


def test_text_cannot_lead_back_to_itself(tmp_path):
    (tmp_path / "a").write_bytes(b"ccollections\nUserString\n)Rq\0}Vdata\nh\0\x85sb.")
    with pytest.raises(archiver.CorruptArchiveError, match="its data is not text"):
        archiver.load(tmp_path / "a")


def holding(item):
    array = np.empty(1, object)
    array[0] = item
    return array


@pytest.mark.parametrize(
    ("link", "count"),
    [
        (lambda inner: deque([(inner,)]), 3000),
        (lambda inner: deque([deque([[inner]])]), 3000),
        (lambda inner: [chain(300, lambda below: (below or inner,))], 70),
        (lambda inner: holding(((inner,),)), 1000),
        (lambda inner: slice(inner), 10_000),
        (lambda inner: SimpleNamespace(before=holding(inner)), 2100),
    ],
)
def test_what_the_first_release_loaded_still_loads(link, count):
    assert len(round_trip(chain(count, link))) == count


def test_a_caller_who_trusts_the_writer_has_no_limit_on_depth():
    data = archiver.dumps({"chain": chain(2100, holding)})
    with pytest.raises(archiver.RefusedError, match="trusted=True"):
        archiver.loads(data, select="chain")
    assert len(archiver.loads(data, select="chain", trusted=True)) == 2100


def test_tuples_around_dtypes_at_both_limits_of_the_first_release(tmp_path):
    dtypes = b"Vu1\nq\x000" + (SUBARRAY + b"q\x000") * 1000
    assert not refuses(stream(dtypes + nested(("tuple", 8990))), tmp_path)


def test_many_small_cycles_do_not_add_up():
    records = []
    for _ in range(2100):
        records += [{}, SimpleNamespace(), OrderedDict(), defaultdict(list), holding({})]
        plain, spaced, ordered, default, array = records[-5:]
        plain["a"], spaced.a, ordered["a"] = holding(plain), holding(spaced), deque([ordered])
        default["a"].append(default)
        array[0]["owner"] = array
    assert len(round_trip(records)) == len(records)
