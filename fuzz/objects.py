"""Small objects that between them use the kinds and the names that load with no trust."""

import argparse
import array
import collections
import datetime as dt
import decimal
import fractions
import gzip
import io
import pathlib
import pickle
import random
import tempfile
import types
import uuid
import zoneinfo

import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import datasets
import joblib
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

import archiver
from archiver.foreign.graphlab import Image, SavedModel
from archiver.training import Batch
from archiver.training.keyed import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from archiver.training.reserves import Reserves
from tests.codecs.folders.trees import make
from tests.codecs.frames import arrow_data, pandas_data


def plain():
    """Return objects that load from a plain pickle too."""
    return [*_standard(), *_numpy(), *_torch()]


def by_codec():
    """Return objects that load only from an archive."""
    libraries = _arrow, _pandas, _polars, _scipy, _torch_layouts, _labelled, _lazy, _our_own
    halves = np.ones(2, ml_dtypes.bfloat16)
    return [*(obj for library in libraries for obj in library()), [halves, halves[0]]]


def other_files():
    """Return files of other formats that `load` reads."""
    tensors = {"a": torch.ones(2, 3).T, "b": torch.nn.Parameter(torch.ones(1))}
    files = [io.BytesIO() for _ in range(3)]
    torch.save(tensors, files[0])
    torch.save(tensors, files[1], _use_new_zipfile_serialization=False)
    joblib.dump({"a": np.arange(6).reshape(2, 3), "b": np.array([None])}, files[2])
    packed = gzip.compress(pickle.dumps({"a": [1]}), mtime=0)
    return [*(file.getvalue() for file in files), packed]


def _standard():
    cycle = {"a": [1, 2.5, None, True, "text", b"bytes", (1, 2), {3}, frozenset({4}), 2**70]}
    cycle["self"] = [cycle, (cycle,)]
    zone = dt.timezone(dt.timedelta(hours=1), "a")
    return [
        cycle,
        [{"a": bytearray(b"a")}, range(3), slice(1), 1j, ..., NotImplemented, type(None), int],
        {dt.date(2020, 2, 29): dt.time(1, tzinfo=zone), "a": dt.timedelta(1)},
        dt.datetime(2020, 1, 1, tzinfo=zoneinfo.ZoneInfo("Europe/Oslo")),
        [decimal.Decimal("1.10"), fractions.Fraction(1, 3), uuid.UUID(int=7)],
        [pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/a"), array.array("i", [1, 2])],
        collections.OrderedDict(a=collections.defaultdict(list, a=[1]), b=collections.Counter("a")),
        [collections.deque([1], 2), collections.ChainMap({"a": 1}), collections.UserDict(a=1)],
        [collections.UserList([1]), collections.UserString("a")],
        [argparse.Namespace(a=1), types.SimpleNamespace(a=[]), random.Random(0)],
    ]


def _numpy():
    grid = np.arange(12.0).reshape(3, 4)
    records = np.zeros(2, np.dtype([("a", "u1"), (("title", "b"), "<f4", (2,))], align=True))
    objects = np.array([[None, "a"], [1, 2]], object)
    bits = [np.random.PCG64, np.random.Philox, np.random.SFC64]
    return [
        grid,
        {"a": grid.T, "b": grid[::-1, 1], "c": np.broadcast_to(grid[0], (2, 4)), "d": grid[:0]},
        [records, records[0], records.view(np.recarray), records.dtype],
        [objects, objects.T, np.array([(1, None)], "i2,O")],
        [np.array(["a"]), np.char.array([b"a"]), np.array([1], "M8[s]"), grid.view(np.matrix)],
        [np.ma.array(grid, mask=grid > 3, fill_value=1), np.ma.masked, np.ma.array(records)],
        [np.float32(1), np.str_("a"), np.timedelta64(1, "s"), np.dtype("i4", metadata={"a": 1})],
        *([np.array(["a"], "T")] if hasattr(np.dtypes, "StringDType") else []),
        *(np.random.Generator(cls(0)) for cls in bits),
        [np.random.RandomState(0), np.random.SeedSequence(1)],
    ]


def _torch():
    grid = torch.arange(12.0).reshape(3, 4)
    marked = torch.nn.Parameter(torch.ones(2))
    marked.note, marked.grad, grid.note = "a", torch.ones(2), 1
    return [
        torch.ones(2, 3, dtype=torch.bfloat16),
        {"a": grid, "b": grid.T[1:], "c": grid[:0], "d": marked},
        [torch.ones(2, dtype=torch.cfloat).conj(), torch.ones(2, device="meta")],
        [torch.int8, torch.Size([1]), torch.device("cpu", 0), torch.strided, torch.__version__],
        torch.eye(2).to_sparse(),
        torch.eye(2).to_sparse_csr(),
        torch.quantize_per_tensor(torch.ones(4), 0.5, 1, torch.qint8),
        torch.quantize_per_channel(grid, torch.ones(3), torch.zeros(3).long(), 0, torch.quint8),
    ]


def _torch_layouts():
    rows, wide = [torch.ones(1, 2), torch.ones(2, 2)], torch.zeros(1 << 15)
    return [
        [wide[:2], wide[-2:]],  # A store with a hole.
        torch.eye(4).to_sparse_bsc((2, 2)),
        torch.quantize_per_tensor(torch.ones(3), 0.5, 1, torch.quint4x2),
        *(torch.nested.nested_tensor(rows, layout=each) for each in (torch.strided, torch.jagged)),
        [torch.Generator(), torch.ones(2).untyped_storage()],
        *([torch.ones(2).to_mkldnn()] if torch.backends.mkldnn.is_available() else []),
    ]


def _arrow():
    rng = np.random.default_rng(0)
    table = pa.table({"a": [1, None], "b": ["a", "b"]}, metadata={"a": "b"})
    return [
        *(arrow_data.random_array(rng, 5) for _ in range(30)),
        *(table, table.to_batches()[0], table["b"]),
        [table.schema, table.field(0), pa.list_(pa.int8()), pa.scalar([1]), pa.py_buffer(b"a")],
    ]


def _pandas():
    columns = [pd.Series(each, dtype=each.dtype) for each in pandas_data.samples().values()]
    index = pd.MultiIndex.from_tuples([(1, "a"), (2, None)], names=["a", None])
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5], 3: ["a", None]}, index)
    frame.attrs["a"] = 1
    scalars = pandas_data.scalars()
    return [
        *(column.to_frame("a") for column in columns[5:]),
        *(frame, frame["a"], index, pd.RangeIndex(3), pd.array([1, None])),
        pd.date_range("2020-01-01", periods=2, freq="B", tz="UTC"),
        *(scalars[start : start + 3] for start in range(0, len(scalars), 3)),
    ]


def _polars():
    frame = pl.DataFrame({"a": [1, None], "b": [["a"], None], "c": [{"a": 1.5}, None]})
    return [
        frame,
        pl.Series(["a", None, "a long value, which is not inside its view"]),
        pl.Series([["a"], None, []], dtype=pl.List(pl.Enum(["a", "b"]))),
        pl.Series(["a", None, "b"], dtype=pl.Categorical),
        pl.Series([1, None], dtype=pl.Int128),
        [frame.schema, pl.Datetime("ms", "UTC"), pl.Array(pl.Int8, 2), pl.Decimal(9, 2), pl.Int8],
    ]


def _scipy():
    matrix = sparse.csr_array(np.eye(2))
    matrix.note = 1
    return [matrix, *(matrix.asformat(name) for name in ("bsr", "coo", "dia", "dok", "lil"))]


def _labelled():
    grid = np.arange(6.0).reshape(2, 3)
    array = xr.DataArray(grid, {"x": ["a", "b"], "y": [1, 2, 3]}, name="a", attrs={"a": 1})
    tree = xr.DataTree.from_dict({"/": array.to_dataset(), "/b": xr.Dataset({"b": 1})})
    steps = xr.indexes.RangeIndex.arange(0.0, 1.0, 0.5, dim="x")
    return [
        da.from_array(grid, 2),
        da.from_array(np.ma.array([1, 2], mask=[0, 1]), 1),
        da.from_array(np.array([None, "a"]), 1),
        *(array, array.stack(z=["x", "y"]).to_dataset(), tree["b"]),
        xr.Dataset(coords=xr.Coordinates.from_xindex(steps)),
        [numcodecs.Delta("i4"), numcodecs.Zlib(), zarr.codecs.BloscCodec()],
    ]


def _lazy():
    columns = {"a": [1, 2], "b": pd.Categorical(["x", None]), "c": [0.5, None]}
    frame = dd.from_pandas(pd.DataFrame(columns, pd.Index([3, 4], name="i")), npartitions=2)
    features = {
        "a": datasets.ClassLabel(names=["x", "y"]),
        "b": datasets.List({"c": datasets.Value("int8")}),
        "d": datasets.Array2D((1, 1), "int8"),
        "e": datasets.Image(decode=False),
    }
    row = {"a": 1, "b": [{"c": 1}], "d": [[1]], "e": {"bytes": b"a", "path": None}}
    dataset = datasets.Dataset.from_list(
        [row], datasets.Features(features), split=datasets.Split.TEST
    )
    return [
        *(frame, frame["b"], frame.index, frame["a"].sum(), db.from_sequence([1, "a"], 1)),
        pl.LazyFrame({"a": [1, None], "b": [["a"], None]}),
        *(datasets.DatasetDict(a=dataset.with_format("numpy")), dataset["a"]),
    ]


def _our_own():
    ids, lengths = torch.arange(3), torch.tensor([1, 2])
    batch = Batch(
        dense_features={"a": KeyedTensor(["a"], [1], torch.ones(2, 1))},
        sparse_features={"a": KeyedJaggedTensor(["a"], [3], ids, lengths, torch.ones(3))},
        sequence_dense_features={"a": JaggedTensor(torch.ones(3, 1), lengths)},
        reserves=Reserves(pa.record_batch({"a": [1, 2]})),
    )
    with tempfile.TemporaryDirectory() as root:
        files = {"a/b": b"12", "a/up": "../c", "c": b"", "empty": None}
        folder = archiver.loads(archiver.dumps(archiver.Folder(make(pathlib.Path(root), files))))
    return [batch, folder, [Image(1, 1, 1, "raw", b"a"), SavedModel("a", {"a": b"a"})]]
