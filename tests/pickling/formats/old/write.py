# ruff: noqa: UP032, RUF005
"""Write sample files with an old library: `python write.py pandas|joblib|numpy|torch FOLDER`.

`write.sh` runs this in each environment, so it must work from Python 2.7 on. Beside each sample
goes what `describe` said of the values there, and the tests expect to hear the same here.
"""

import collections
import datetime
import decimal
import fractions
import gzip
import json
import os
import pickle
import platform
import random
import sys
import uuid

import numpy as np


def describe(value):
    """Return JSON that does not depend on a library's version."""
    package = type(value).__module__.split(".")[0]
    if isinstance(value, dict):
        return {str(key): describe(each) for key, each in value.items()}
    if package == "pandas":
        return _describe_pandas(value)
    if package == "torch" or hasattr(value, "requires_grad"):
        return _describe_torch(value)
    if isinstance(value, np.ndarray):
        items = describe(value.ravel().tolist()) if value.dtype.kind != "M" else str(value)
        return [type(value).__name__, value.dtype.str, list(value.shape), items]
    if hasattr(value, "bit_generator"):
        return value.bit_generator.random_raw(2).tolist()
    if isinstance(value, np.random.RandomState):
        return value.rand(2).tolist()
    if isinstance(value, random.Random):
        return value.random()
    if isinstance(value, (list, tuple, collections.deque)):
        return [describe(each) for each in value]
    if isinstance(value, (set, frozenset)):
        return sorted(value)
    if isinstance(value, type):
        return np.dtype(value).char if issubclass(value, np.generic) else value.__name__
    if isinstance(value, datetime.datetime):
        return value.isoformat()
    return "{}".format(value.item() if isinstance(value, np.generic) else value)


def _describe_pandas(value):
    import pandas as pd

    if isinstance(value, pd.DataFrame):
        columns = [value.iloc[:, place] for place in range(value.shape[1])]
        return describe([value.columns, columns])
    if isinstance(value, pd.Series):
        return [describe([value.name, value.index, value.tolist()]), value.dtype.kind]
    if isinstance(value, pd.Index):
        return describe([list(value.names), value.tolist(), getattr(value, "freq", None)])
    if isinstance(value, pd.Categorical):
        return describe([value.categories, value.codes, value.ordered])
    if hasattr(value, "rollforward"):
        return [type(value).__name__, str(pd.Timestamp("2020-01-31 10:00") + value)]
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return describe(list(value))
    return value.isoformat() if isinstance(value, datetime.datetime) else str(value)


def _describe_torch(value):
    import torch

    if not torch.is_tensor(value):
        return str(value.tolist() if hasattr(value, "tolist") else value)
    facts = [type(value).__name__, str(value.dtype), str(value.layout), value.requires_grad]
    if getattr(value, "is_quantized", False):
        value = value.dequantize()
    dense = value if value.layout == torch.strided else value.to_dense()
    return facts + [str(dense.tolist()), getattr(value, "note", None)]


def pandas_values():
    import pandas as pd

    days = pd.date_range("2020-03-07", periods=3)
    zone = datetime.timezone(datetime.timedelta(hours=9))  # A zone's name would need pytz.
    zoned = days.tz_localize(zone)
    columns = collections.OrderedDict(
        [
            ("int", [1, 2, 3]),
            ("float", [0.5, np.nan, 2.0]),
            ("text", ["a", None, "c"]),
            ("day", days),
            ("zoned", zoned),
            ("span", days - days[0]),
            ("period", days.to_period("D")),
            ("category", pd.Categorical(["x", "y", "x"], ordered=True)),
            ("interval", pd.interval_range(0, 3)),
            ("nullable", pd.array([1, None, 3], "Int64")),
            ("string", pd.array(["a", None, "c"], "string")),
            ("sparse", pd.arrays.SparseArray([0, 0, 4])),
        ]
    )
    release = tuple(map(int, pd.__version__.split(".")[:2]))
    for name in ["period", "interval", "string"] if release < (1, 5) else []:
        del columns[name]  # pandas 3 cannot read these itself.
    indexes = {
        "int": pd.Index([0, 2, 7]),
        "unsigned": pd.Index(np.array([0, 2, 7], "u8")),
        "float": pd.Index([0.5, 2.0, 7.0], name="x"),
        "range": pd.RangeIndex(1, 7, 2),
        "days": days,
        "zoned": zoned,
        "spans": pd.to_timedelta([1, 2, 4], "s"),
        "periods": days.to_period("M"),
        "intervals": pd.interval_range(0, 3),
        "categories": pd.CategoricalIndex(["x", "y", "x"]),
        "levels": pd.MultiIndex.from_arrays([["a", "a", "b"], [1, 2, 1]], names=["k", "n"]),
    }
    values = {"frame": pd.DataFrame(columns)}
    values.update(("column " + name, values["frame"][name].copy()) for name in columns)
    for name, index in indexes.items():
        values["index " + name] = pd.Series([1.0, 2.0, 3.0], index, name=name)
    values.update(
        nat=pd.NaT,
        timestamp=pd.Timestamp("2020-01-02 03:04:05.000000006"),
        zoned_timestamp=pd.Timestamp("2020-01-02", tz=zone),
        timestamp_of_a_range=days[1],
        timedelta=pd.Timedelta(5, "s"),
        period=pd.Period("2020Q1"),
        interval=pd.Interval(1, 2),
        categorical=columns["category"],
        day=pd.offsets.Day(2),
        month_end=pd.offsets.MonthEnd(),
        business_day=pd.offsets.BusinessDay(3),
        week=pd.offsets.Week(weekday=1),
        years=pd.DateOffset(years=1),
    )
    if release < (1, 1):  # Nor these.
        del values["period"], values["index periods"]
    return values


def array_values():
    shared = np.arange(6, dtype="<i8").reshape(2, 3)
    return {
        "c": shared,
        "again": shared,
        "fortran": np.asfortranarray(np.arange(6, dtype="<f4").reshape(2, 3)),
        "empty": np.zeros((0, 2)),
        "days": np.array(["2020-01-02"], "M8[D]"),
        "objects": np.array([1, "abc", {"a": 2}], object),
        "records": np.array([(1, 2.5)], [("a", "i1"), ("b", "<f8")]),
        "matrix": np.matrix([[1.0, 2.0]]),
        "beside": [1, "two"],
    }


def numpy_values():
    values = array_values()
    values.update(
        recarray=values["records"].view(np.recarray),
        chararray=np.char.array([b"ab".decode(), b"c".decode()]),
        masked=np.ma.array([1.0, 2.0], mask=[False, True]),
        scalars=[np.float32(1.5), np.int64(2), np.bool_(True), np.datetime64("2020-01-02")],
        types=[np.float64, np.bool_, np.longdouble, np.clongdouble, np.bytes_, np.str_, np.record],
        random_state=np.random.RandomState(1),
        containers=[{1}, frozenset([2]), collections.deque([3]), collections.Counter("aa")],
        ordered=collections.OrderedDict(a=collections.defaultdict(list, b=[1])),
        numbers=[decimal.Decimal("1.5"), fractions.Fraction(1, 3), 1 + 2j, uuid.UUID(int=5)],
        moment=datetime.datetime(2020, 1, 2, 3, 4, 5),
        random=random.Random(1),
    )
    if hasattr(np.random, "default_rng"):
        values["generator"] = np.random.default_rng(1)
    return values


def torch_values():
    import torch

    base = torch.arange(6).float().reshape(2, 3)
    values = {
        "tensor": base,
        "view": base.t()[1:],
        "long": torch.tensor([1, 2]),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "state": torch.nn.BatchNorm1d(2).state_dict(),
        "size": base.size(),
        "device": base.device,
        "storage": torch.ones(2).storage(),
    }
    if hasattr(base, "as_subclass"):
        global Tagged
        Tagged = type("Tagged", (torch.Tensor,), {})
        tagged = base.as_subclass(Tagged)
        tagged.note = "kept"
        quantized = torch.quantize_per_tensor(base, 0.5, 0, torch.quint8)
        values.update(quantized=quantized, sparse=base.to_sparse(), tagged=tagged)
    if hasattr(torch._utils, "_rebuild_sparse_csr_tensor"):
        values["rows"] = base.to_sparse_csr()
    return values


def main(library, folder):
    version = __import__(library).__version__.split("+")[0]
    python = ".".join(platform.python_version_tuple()[:2])
    stem = os.path.join(folder, "{}-{}-py{}".format(library, version, python))
    if library == "joblib":
        import joblib

        values = array_values()
        joblib.dump(values, stem + ".pkl")
        joblib.dump(values, stem + ".inline", compress=3)
        joblib.dump(values, stem + ".apart", compress=3, cache_size=0)
    elif library == "torch":
        import torch

        values = torch_values()
        torch.save(values, stem + ".pt")
    else:
        values = pandas_values() if library == "pandas" else numpy_values()
        protocols = [pickle.HIGHEST_PROTOCOL] + [0] * (library == "numpy")
        for protocol in protocols:
            with gzip.GzipFile("{}.{}.gz".format(stem, protocol), "wb", mtime=0) as file:
                file.write(pickle.dumps(values, protocol))
    with gzip.GzipFile(stem + ".json.gz", "wb", mtime=0) as file:
        file.write(json.dumps(describe(values), sort_keys=True).encode())


if __name__ == "__main__":
    main(*sys.argv[1:])
