"""pandas cases."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa

from tests.fidelity.corpus import MIB, ROWS, Corpus, cycle, floats, ints, objects, odd_floats, words

CASES = Corpus()
case = CASES.add


def frame(index=None, **columns):
    """The given columns beside a float column that makes the frame big."""
    result = pd.DataFrame({"x": floats(), **columns})
    return result if index is None else result.set_axis(index)


def labelled(columns):
    return pd.DataFrame(floats(ROWS, len(columns)), columns=columns)


def mixed(*values):
    return pd.Series(objects(*values), dtype=object)


def editable(original, restored):
    for position in range(restored.shape[1]):
        restored.iloc[0, position] = original.iloc[1, position]


class Survey(pd.DataFrame):
    _metadata = ["wave"]

    @property
    def _constructor(self):
        return Survey


@case()
def pd_float_bits():
    return frame(double=odd_floats(), single=odd_floats("f4"), half=odd_floats("f2"))


@case(then=editable)
def pd_editable_after_load():
    return frame(
        n=ints(9),
        at=ints(10**9).astype("M8[s]"),
        kind=pd.Categorical(cycle("a", "b")),
        maybe=pd.array(ints(9), "Int64"),
    )


@case()
def pd_complex_and_unsigned():
    return frame(z=floats() + 1j, big=ints(9).astype("u8") + np.uint64(2**63))


@case()
def pd_multiindex_rows():
    levels = [["z", "a", "unused"], pd.date_range("2020-01-01", periods=50)]
    return frame(pd.MultiIndex(levels, [ints(3) - 1, ints(50)], names=["site", None]))


@case()
def pd_multiindex_columns():
    return labelled(pd.MultiIndex.from_product([["b", "a"], [2, 1]], names=["metric", 0]))


@case()
def pd_duplicate_column_names():
    return frame(n=ints(9), s=words()).set_axis(["a", "a", "b"], axis=1)


@case()
def pd_mixed_column_names():
    return labelled(pd.Index([1, "1", ("a", 2), None, 2.5], dtype=object))


@case()
def pd_int_column_names():
    return [labelled(pd.Index([7, 3])), labelled(pd.RangeIndex(2))]


@case()
def pd_index_named_like_column():
    return frame(pd.Index(ints(9), name="x"), __index_level_0__=ints(5))


@case()
def pd_range_index():
    return frame(pd.RangeIndex(3 * ROWS, 0, -3, name="row"))


@case()
def pd_categoricals():
    return frame(
        size=pd.Categorical(cycle("S", None, "L"), ["S", "M", "L"], ordered=True),
        code=pd.Categorical(cycle(30, 10), [30, 20, 10]),
        binned=pd.cut(floats(), 4),
    )


@case()
def pd_nullable():
    return frame(
        n=pd.array(cycle(2**62 + 1, None), "Int64"),
        full=pd.array(ints(9), "UInt8"),
        flag=pd.array(cycle(True, None, False), "boolean"),
        nan_and_na=pd.arrays.FloatingArray(odd_floats(), np.arange(ROWS) % 9 == 8),
    )


@case()
def pd_arrow_dtypes():
    columns = {
        "n": pa.array(cycle(1, None), pa.int32()),
        "text": pa.array(cycle("a", None)),
        "items": pa.array(cycle([1.5], [], None)),
        "price": pa.array(cycle(Decimal("1.10"), None), pa.decimal128(9, 2)),
    }
    return frame(**{name: pd.arrays.ArrowExtensionArray(c) for name, c in columns.items()})


@case()
def pd_string_flavours():
    text = cycle("a", None, "", "naïve")
    return frame(
        default=pd.array(text, "str"),
        arrow=pd.array(text, "string[pyarrow]"),
        python=pd.array(text, "string[python]"),
        boxed=mixed("a", "b"),
    )


@case()
def pd_object_mixed():
    return frame(any=mixed(1, "1", 1.0, True, b"1"), only_ints=mixed(1, 2), huge=mixed(2**80))


@case()
def pd_object_containers():
    return frame(
        lists=pd.Series([[i] * (i % 3) for i in range(ROWS)]),
        dicts=pd.Series([{"a": i} if i % 2 else {"b": None} for i in range(ROWS)]),
        tuples=mixed((1, 2), ()),
    ).head(4000)  # Each cell is compared on its own, which is slow.


@case()
def pd_object_decimal_and_date():
    return frame(
        price=mixed(Decimal("1.10"), Decimal("1.1"), Decimal("-0")),
        day=mixed(dt.date(2020, 2, 29), dt.datetime(2020, 2, 29)),
    )


@case()
def pd_object_kinds_of_missing():
    return frame(note=mixed("a", None, float("nan"), pd.NA, pd.NaT))


@case()
def pd_time_zones():
    utc = pd.date_range("2021-10-30", periods=ROWS, freq="min", tz="UTC")
    offset = dt.timezone(dt.timedelta(hours=5, minutes=45))
    return frame(utc=utc, berlin=utc.tz_convert("Europe/Berlin"), fixed=utc.tz_convert(offset))


@case()
def pd_index_freq():
    return frame(pd.date_range("2020-01-01", periods=ROWS, freq="15min", tz="Asia/Tokyo"))


@case()
def pd_time_units():
    far = (ints(10**6) + 10**11).astype("M8[s]")
    return frame(s=far, ns=ints(10**18).astype("M8[ns]"), ms=ints(10**6).astype("m8[ms]"))


@case()
def pd_period_and_interval():
    return frame(
        pd.period_range("1990-01-01", periods=ROWS, freq="D"),
        quarter=pd.array(cycle("2020Q1", None), "period[Q-MAR]"),
        span=pd.arrays.IntervalArray.from_breaks(np.arange(ROWS + 1), closed="left"),
    )


@case()
def pd_sparse():
    return frame(
        zeros=pd.arrays.SparseArray(ints(3), fill_value=0),
        gaps=pd.arrays.SparseArray(np.where(ints(3), np.nan, floats()), kind="block"),
    )


@case()
def pd_attrs_and_flags():
    result = frame().set_flags(allows_duplicate_labels=False)
    result.attrs = {"range": (0, 1), 7: dt.date(2020, 1, 1), "weights": floats(3)}
    return result


@case()
def pd_empty():
    no_rows = frame(kind=pd.Categorical(cycle("a", "b")), text=words()).iloc[:0]
    return [pd.DataFrame(), no_rows, pd.DataFrame(index=pd.Index(ints(99)))]


@case(data_only=False)
def pd_subclass():
    survey = Survey(frame())
    survey.wave = 3
    return survey


@case()
def pd_series():
    return [pd.Series(floats(), words(), name=("loss", 1)), pd.Series(ints(9))]


@case()
def pd_tiny_same_frame_twice():
    tiny = pd.DataFrame({"a": [1, 2], "b": ["x", None]})
    return {"train": tiny, "also_train": tiny, "copy": tiny.copy()}


@case(max_bytes=2 * MIB)
def pd_small_slice_of_big():
    return pd.DataFrame({"text": [row.tobytes().hex() for row in floats(ROWS, 16)]}).iloc[:2000]
