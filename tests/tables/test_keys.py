import enum
import math
import struct
from collections import namedtuple
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from itertools import combinations
from uuid import UUID

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from archiver.tables.encoding import keys

pytestmark = pytest.mark.quick

NUMBERS = st.one_of(
    st.integers(-3, 3),
    st.integers(),
    st.integers(-2, 2).map(lambda n: 2**53 + n),
    st.integers(-(10**400), 10**400),
    st.floats(allow_nan=False),
    st.fractions(),
    st.decimals(allow_nan=False, places=3, min_value=-9, max_value=9),
    st.integers(-5, 5).map(lambda n: Fraction(1, 3) + Fraction(n, 10**30)),
)
TEXTS = st.text("a0\0\xff\ud800\uffff\U0001f600", max_size=4)
ZONES = st.sampled_from([None, timezone.utc, timezone(timedelta(hours=5))])
TIMES = st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=ZONES)
ATOMS = st.one_of(st.none(), NUMBERS, TEXTS, st.binary(max_size=3), st.dates(), TIMES, st.uuids())
KEYS = st.recursive(ATOMS, lambda inner: st.lists(inner, max_size=3).map(tuple), max_leaves=4)


@settings(max_examples=100)
@given(st.one_of(*(st.lists(each, min_size=2, max_size=6) for each in (KEYS, NUMBERS, TEXTS))))
def test_bytes_are_equal_and_ordered_as_the_keys_are(some):
    for a, b in combinations(some, 2):
        assert (keys.encode(a) == keys.encode(b)) == (a == b)
        try:
            is_less = a < b
        except TypeError:
            continue
        assert (keys.encode(a) < keys.encode(b)) == is_less
    canonical = keys.canonical_all(some)
    assert keys.encode_each(canonical) == list(map(keys.encode, some))
    decoded = keys.decode_all(b"".join(map(keys.encode, some)))
    assert decoded == some and repr(decoded) == repr(canonical)


@settings(max_examples=150)
@given(st.lists(KEYS, min_size=1, max_size=2), st.data())
def test_the_decoder_takes_only_what_the_encoder_writes(some, data):
    damaged = bytearray(b"".join(map(keys.encode, some)))
    at = data.draw(st.integers(0, len(damaged) - 1))
    damaged[at : at + data.draw(st.integers(0, 2))] = data.draw(st.binary(max_size=2))
    try:
        decoded = keys.decode_all(bytes(damaged))
    except ValueError:
        return
    assert b"".join(map(keys.encode, decoded)) == damaged


@pytest.mark.parametrize(
    "key, spelled",
    [
        (None, "10"),
        (1, "20 bff0000000000000 02"),
        (-1.5, "20 4007ffffffffffff 02"),
        (2**53 + 1, "20 c340000000000000 03 8720000000000001 00"),
        (Fraction(1, 3), "20 bfd5555555555555 03 80 7efc ff"),
        ("a\0é", "30 61 00ff c3a9 00"),
        (b"\0", "40 00ff 00"),
        (date(1, 1, 2), "50 00000002"),
        (datetime(1, 1, 1, 0, 0, 1), "51 00000000000f4240"),
        (datetime(1, 1, 1, 1, tzinfo=timezone(timedelta(hours=1))), "52 0000000000000000"),
        (UUID(int=1), "60" + "00" * 15 + "01"),
        ((None, ("",)), "70 10 70 3000 00 00"),
    ],
)
def test_keys_are_spelled_as_the_docs_say(key, spelled):
    assert keys.encode(key) == bytes.fromhex(spelled)
    assert keys.decode(bytes.fromhex(spelled)) == key


def test_partitions_never_move():
    assert [keys.partition_of(keys.encode(key), 1000) for key in (1, "a", (None,))] == [
        228,
        717,
        339,
    ]


class Colour(str, enum.Enum):
    RED = "red"


@pytest.mark.parametrize(
    "plain, others",
    [
        (1, [1.0, True, np.int64(1), np.uint8(1), np.float32(1), np.True_, Decimal("1.00")]),
        (0, [-0.0, Decimal("-0"), Fraction(0)]),
        (0.5, [Fraction(1, 2), Decimal("0.50"), np.float16(0.5), np.longdouble(0.5)]),
        (Decimal("0.1"), [Fraction(1, 10), Decimal("0.100")]),
        (math.inf, [Decimal("inf"), np.float32("inf")]),
        ("red", [np.str_("red"), Colour.RED]),
        (b"x", [np.bytes_(b"x")]),
        ((1, "a"), [namedtuple("Pair", "a b")(1.0, np.str_("a"))]),
        (date(2020, 1, 2), [np.datetime64("2020-01-02")]),
        (datetime(2020, 1, 2), [pd.Timestamp("2020-01-02"), np.datetime64("2020-01-02", "ns")]),
    ],
)
def test_equal_keys_are_one_key(plain, others):
    for other in others:
        assert keys.encode(other) == keys.encode(plain)
        assert repr(keys.canonical(other)) == repr(plain)


@pytest.mark.parametrize(
    "key",
    [
        *(math.nan, np.float32("nan"), Decimal("NaN"), (1, math.nan), pd.NaT, np.datetime64("NaT")),
        *([1], frozenset(), 1j, bytearray(), timedelta(1), np.timedelta64(1), (1, [2])),
        pd.Timestamp(1),
        np.datetime64(1, "ns"),
    ],
    ids=repr,
)
def test_any_other_key_is_a_type_error_that_names_it(key):
    with pytest.raises(TypeError, match="cannot be a key") as caught:
        keys.encode(key)
    assert repr(key) in str(caught.value)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x10\x10",
        b"0abc",
        b"0\xc0\x80\0",
        b"\x70" * 10_000 + b"\0" * 10_000,
        b"\x50\0\0\0\0",
        b"\x51" + b"\xff" * 8,
        b"\x20\x7f" + b"\xff" * 7 + b"\x02",  # -0.0
        b"\x20\xff\xf8" + bytes(6) + b"\x02",  # NaN
        keys.encode(1)[:-1] + b"\x03\x81\x01\x00",  # 1, the long way
        keys.encode(1)[:-1] + b"\x03\xfe" + struct.pack(">Q", 2**60),
        keys.encode(1)[:-1] + b"\x03\x80" + b"\x7e\xfe\x81\x01" * 500_000 + b"\0",
    ],
    ids=lambda data: data[:12].hex(),
)
def test_bad_bytes_are_a_value_error(data):
    with pytest.raises(ValueError, match="key"):
        keys.decode(data)
