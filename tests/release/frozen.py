"""The values that `samples/` holds. Like those files, they are never changed, only added to."""

import collections
import dataclasses
import datetime as dt
import pathlib
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction

import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import datasets
import dateutil.relativedelta
import dateutil.tz
import ml_dtypes
import numcodecs
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import torch
import xarray as xr
import zarr
from scipy import sparse

Point = collections.namedtuple("Point", "x y")


class Tagged(torch.Tensor):
    pass


class OwnState(np.ndarray):
    def __reduce__(self):
        return super().__reduce__()


class Celsius(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.float32(), "samples.celsius")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, parameters):
        return cls()


@dataclasses.dataclass
class SavesItself:
    text: str

    def save(self, folder):
        pathlib.Path(folder, "text").write_text(self.text)

    @classmethod
    def load(cls, folder):
        return cls(pathlib.Path(folder, "text").read_text())


TRUSTED = [Point, Tagged, OwnState, Celsius, SavesItself, SavesItself.save]
KEYS = [None, -(2**70), -1.5, 0, 3, "", "é\0", "k" * 600, b"\0\xff", dt.date(2020, 2, 29)]
KEYS += [dt.datetime(2020, 2, 29, 12), uuid.UUID(int=7), (1, ("a", None))]
KEYS += [2**70 + 1, Fraction(1, 3), Decimal("0.1"), dt.datetime(2020, 1, 1, tzinfo=dt.timezone.utc)]
TABLES = {
    "columns": {key: {"n": n, "rest": (n / 2, "é", True)} for n, key in enumerate(KEYS)},
    "plain": {f"k{n}": [n, None] for n in range(9)},
    "classes": {n: dt.date(2020, 1, 1 + n) for n in range(9)},
}


def standard():
    cycle = [bytes(range(256)) * 256, bytearray(1 << 16), Point(1, 2), pathlib.Path("a/b")]
    zones = zoneinfo.ZoneInfo("Europe/Oslo"), dateutil.tz.tzoffset("a", 60)
    cycle += [cycle, dt.datetime(2020, 7, 1, tzinfo=zones[0]), zones, dateutil.relativedelta.MO(2)]
    return cycle


def numpy():
    grid = np.arange(1200.0).reshape(30, 40)
    generator = np.random.Generator(np.random.PCG64(1))
    return [
        *(grid, grid.T[::-2], grid.view(np.recarray), np.arange(3).view(OwnState)),
        *(np.arange(3, dtype=">i4"), np.array([[None, "a"]]), np.array([(1, None)], "i2,O")),
        *(np.ma.array([1, 2], mask=[0, 1]), np.ma.masked, np.float16(1.5), np.dtype("M8[s]")),
        *(generator, np.random.RandomState(1), np.random.SeedSequence(1)),
    ]


def tensors():
    grid, wide = torch.arange(12.0).reshape(3, 4), torch.arange(1 << 15)
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    weight.grad = weight.detach() * 2
    return [
        *(grid, grid.T[1:], grid[:0], weight, torch.ones(2).as_subclass(Tagged), torch.int8),
        *(torch.eye(2).to_sparse(), torch.quantize_per_tensor(grid, 0.5, 1, torch.qint8)),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        *(torch.Generator().manual_seed(1), wide[:2], wide[-2:]),
    ]


def arrow():
    table = pa.table({"a": [1, None], "b": [["x"], []], "c": pa.array("uv").dictionary_encode()})
    months = pa.array(pd.period_range("2020-01", periods=1, freq="M").array)
    return [
        *(table, table.to_batches()[0], table["a"], pa.array([{"a": 1.5}]), table.schema),
        *(pa.scalar([1]), pa.py_buffer(b"a"), Celsius(), months.type),
    ]


def pandas():
    index = pd.MultiIndex.from_tuples([(1, "a"), (2, "b")], names=["n", None])
    days = pd.date_range("2020-01-01", periods=2, freq="B", tz="UTC", unit="ns")
    columns = {"a": [0.5, np.nan], "b": pd.array([1, None]), "c": [[1], None], "d": days}
    frame = pd.DataFrame({**columns, "e": pd.Categorical([3, 4])}, index)
    frame.attrs["unit"] = "m"
    return [
        *(frame, frame["a"], days, pd.RangeIndex(3), pd.array([True, None]), pd.Int8Dtype()),
        *(pd.Interval(1, 2), pd.NA, pd.NaT, pd.offsets.MonthEnd(2), pd.Period("2020-01", "M")),
        *(pd.Timedelta(1), pd.Timestamp(1)),
    ]


def polars():
    frame = pl.DataFrame({"a": [1, None], "b": [["x"], None]})
    return [frame, pl.Series("c", ["x", None], pl.Enum(["x"])), frame.schema, pl.Datetime("ms")]


def scipy():
    matrix = sparse.csr_array(np.eye(2))
    matrix.note = 1
    return [matrix, matrix.tocoo()]


def labelled():
    grid = np.arange(6.0).reshape(2, 3)
    array = xr.DataArray(grid, {"x": [0.5, 1.5], "y": [1, 2, 3]}, name="a", attrs={"unit": "m"})
    tree = xr.DataTree.from_dict({"/": array.to_dataset(), "/b": xr.Dataset({"b": 1})})
    steps = xr.indexes.RangeIndex.arange(0.0, 1.0, 0.5, dim="x")
    return [
        *(da.from_array(grid, 2), da.from_array(np.array([None, "a"]), 1)),
        *(array, array.stack(z=["x", "y"]).to_dataset(), tree, tree["b"]),
        *(xr.Dataset(coords=xr.Coordinates.from_xindex(steps)), numcodecs.Zlib(3)),
        zarr.codecs.ZstdCodec(level=3),
    ]


def rarer():
    waves = torch.tensor([1 + 2j])
    frame = pd.DataFrame({"a": [1j, 2], "b": pd.interval_range(0, 2)})
    return [np.broadcast_to(1, 3), waves.conj(), waves.conj().imag, da.arange(3).sum(), frame]


GROUPS = [standard, numpy, tensors, arrow, pandas, polars, scipy, labelled, rarer]


def lazy():
    """What `samples/1.1/lazy.zip` holds."""
    columns = {"a": [1, 2, 3], "b": pd.Categorical([5, None, 6]), "c": [0.5, np.nan, 1.5]}
    frame = dd.from_pandas(pd.DataFrame(columns, pd.Index([3, 4, 7], name="i")), npartitions=2)
    features = {
        "label": datasets.ClassLabel(names=["no", "yes"]),
        "items": datasets.List({"n": datasets.Value("int8")}),
        "grid": datasets.Array2D((1, 2), "int8"),
    }
    rows = [{"label": n % 2, "items": [{"n": n}], "grid": [[n, 1]]} for n in range(3)]
    dataset = datasets.Dataset.from_list(
        rows, datasets.Features(features), split=datasets.Split.TEST
    ).select([2, 1])
    return {
        "dask": [frame, frame["a"], frame.index, frame["a"].sum()],
        "mixed": frame["a"].where(frame["a"] < 3),  # Integers, and then floats.
        "bag": db.from_sequence([1, "a", None], 2),
        "polars": pl.LazyFrame({"a": [1, None], "b": [["x"], None]}),
        "splits": datasets.DatasetDict(test=dataset.with_format("numpy", ["label"])),
        "column": dataset["label"],
    }


def small():
    """What `samples/1.1/small.zip` holds: values that share a store, and the types of ml_dtypes."""
    columns = [{"a": [n, 2], "b": [0.5, n], "c": ["x", None]} for n in range(3)]
    return {
        "arrays": [np.arange(n, n + 4, dtype=dtype) for n in range(40) for dtype in ("f8", ">i2")],
        "scalars": [np.float32(1.5), np.int64(-2), np.bool_(True), np.datetime64("2020-02-29")],
        "pandas": [pd.DataFrame(each) for each in columns],
        "polars": [pl.DataFrame(each) for each in columns],
        "ml_dtypes": [np.arange(3).astype(ml_dtypes.bfloat16), ml_dtypes.float8_e4m3fn(0.5)],
    }


def bounded():
    """What `samples/1.1/statistics.zip` holds, in partitions of 100 rows that have their bounds."""
    days = [dt.date(2020, 1, 1) + dt.timedelta(n) for n in range(400)]
    names = [f"é{n:03}" if n % 7 else None for n in range(400)]
    return pa.table({"n": range(400), "half": np.arange(400) / 2, "day": days, "name": names})
