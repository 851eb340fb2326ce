"""Columns, indexes and scalars of every kind that pandas 2.2 and pandas 3 both have."""

import datetime as dt
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
from dateutil import tz
from dateutil.relativedelta import MO

ZONES = [
    dt.timezone.utc,
    dt.timezone(dt.timedelta(hours=-3, minutes=-30), "NST"),
    ZoneInfo("Europe/Berlin"),
    tz.gettz("America/Lima"),
    tz.tzutc(),
    tz.tzoffset("IST", 19800),
]


def objects(*values):
    return np.fromiter(values, object, len(values))


def _index(*values):
    return pd.Index(objects(*values), dtype=object, tupleize_cols=False)


def samples():
    """Return a few values of each kind of column, by name."""
    times = np.array([0, 1635642000, 1635645600, "NaT"], "M8[s]")
    zoned = [pd.DatetimeIndex(times).tz_localize("UTC").tz_convert(zone) for zone in ZONES]
    arrow = {
        "int": pa.array([1, None, 3], pa.int16()),
        "list": pa.array([["a"], [], None]),
        "struct": pa.array([{"a": 1.5}, None]),
        "dictionary": pa.array(["a", None, "b"]).dictionary_encode(),
    }
    return {
        **{code: np.array([0, 1, 100], code) for code in ("?", "i1", "u2", "i4", "u8", "q")},
        **{code: np.array([-0.0, np.nan, np.inf], code) for code in ("f4", "f8", "c8", "c16")},
        **{f"M8[{unit}]": times.astype(f"M8[{unit}]") for unit in ("s", "ns")},
        **{f"zone {number}": each.array for number, each in enumerate(zoned)},
        **{name: pd.array([1, None, 0], name) for name in ("Int8", "UInt64", "Float32", "boolean")},
        **{f"arrow {name}": pd.arrays.ArrowExtensionArray(each) for name, each in arrow.items()},
        "m8[ms]": np.array([1, "NaT", -5], "m8[ms]"),
        "period": pd.array(["2020Q1", None, "1999Q4"], "period[Q-MAR]"),
        "interval": pd.arrays.IntervalArray.from_tuples([(0.5, 1.5), None, (2, 3)], "both"),
        "zoned interval": pd.arrays.IntervalArray.from_breaks(zoned[2][:3]),
        "string[python]": pd.array(["a", None, "naïve"], "string[python]"),
        "string[pyarrow]": pd.array(["a", None, "naïve"], "string[pyarrow]"),
        "text and None": objects("a", None, "", "naïve\0"),
        "text and nan": objects("a", np.nan),
        "text and NA": objects("a", pd.NA),
        "text and two missing": objects("a", np.nan, None),
        "text and numbers": objects("a", 1.5, np.nan),
        "text and bytes": objects("a", b"a"),
        "surrogate": objects("a", "\udc80"),
        "bytes": objects(b"a", None, b"\xff\0"),
        "only None": objects(None),
        "objects": objects(1, (2, "3"), Decimal("1.10"), dt.date(2020, 2, 29), pd.NaT),
        "categories": pd.Categorical.from_codes([2, -1, 0], _index("z", "unused", "a"), True),
        "no categories": pd.Categorical.from_codes([-1], pd.Index([], "i8")),
        "mixed categories": pd.Categorical.from_codes([1, 0], _index(1, "1")),
        "time categories": pd.Categorical(zoned[2][:3]),
        "interval categories": pd.cut(np.arange(9.0), 3),
        "sparse": pd.arrays.SparseArray([0, 3, 0, 0], fill_value=0),
        "sparse blocks": pd.arrays.SparseArray([np.nan, 1.0, 2.0], kind="block"),
    }


def _pick(rng, choices):
    return choices[rng.integers(len(choices))]


def random_values(rng, pool, rows):
    values = _pick(rng, list(pool.values()))
    taken = values.take(rng.integers(len(values), size=2 * rows + 3))
    return _pick(rng, [taken[:rows], taken[3 : 3 + rows], taken[: 2 * rows : 2]])


def random_index(rng, pool, rows):
    def flat():
        values = random_values(rng, pool, rows)
        return pd.Index(values, values.dtype, name=_pick(rng, names), tupleize_cols=False)

    def levels():
        kinds = ["i4", "f8", "zone 2", "period", "categories", "objects", "string[pyarrow]"]
        chosen = [pool[_pick(rng, kinds)] for _ in range(2)]
        found = [pd.Index(each, each.dtype, tupleize_cols=False).dropna() for each in chosen]
        codes = [rng.integers(-1, len(level), size=rows) for level in found]
        return pd.MultiIndex(found, codes, names=[_pick(rng, names), 1])

    def dates():
        freq = _pick(rng, ["B", "15min", "W-WED", pd.offsets.CDay(holidays=["2020-01-02"])])
        return pd.date_range("2020-01-01", periods=rows, freq=freq, tz=ZONES[2], unit="us")

    names = [None, "a", 7, ("t", 1)]
    return _pick(rng, [flat, flat, levels, dates, lambda: pd.RangeIndex(5, 5 - 2 * rows, -2)])()


def random_frame(rng, pool):
    rows, width = _pick(rng, [0, 1, 9, 230]), int(rng.integers(7))
    arrays = [random_values(rng, pool, rows) for _ in range(width)]
    columns = {n: pd.Series(each, dtype=each.dtype, copy=False) for n, each in enumerate(arrays)}
    frame = pd.DataFrame(columns, index=pd.RangeIndex(rows), copy=bool(rng.integers(2)))
    frame.index, frame.columns = random_index(rng, pool, rows), random_index(rng, pool, width)
    return frame


def scalars():
    offsets = pd.offsets
    calendar = np.busdaycalendar("Sun Mon", ["2020-01-06"])
    return [
        pd.NA,
        pd.NaT,
        pd.Timestamp("2020-02-29 01:02:03.000000004"),
        pd.Timestamp(np.datetime64("12000-01-01", "s")),
        *(pd.Timestamp(1635642000 + 3600 * n, unit="s", tz=z) for z in ZONES for n in (0, 1)),
        pd.Timedelta(np.timedelta64(-5, "ms")),
        pd.Period("2020-03", "2M"),
        pd.Interval(1, 2.5, "left"),
        pd.Interval(pd.Timestamp(0), pd.Timestamp(1)),
        offsets.Minute(-3),
        offsets.Easter(),
        offsets.BusinessHour(start=["08:00", "13:00"], end=["12:00", "17:00"]),
        offsets.CustomBusinessDay(2, True, weekmask="Sun Mon", holidays=["2020-01-06"]),
        offsets.CustomBusinessMonthEnd(calendar=calendar),
        offsets.FY5253Quarter(startingMonth=3, variation="last"),
        offsets.WeekOfMonth(week=2, weekday=4),
        pd.DateOffset(2, months=1, weekday=MO(2)),
        pd.CategoricalDtype(),
        pd.IntervalDtype(),
        *ZONES,
    ]
