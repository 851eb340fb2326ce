"""`write FOLDER` or `check FOLDER`, run by two environments whose libraries differ.

Each makes the same objects with its own libraries, and compares them with what the other wrote.
"""

import datetime as dt
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse

import archiver
from tests.codecs.frames import arrow_data, pandas_data


def numpy_arrays():
    base = np.arange(24.0).reshape(4, 6)
    record = np.dtype([("a", "u1"), ("b", "f8", (2,)), (("title", "c"), "U3")], align=True)
    codes = ["?", "i1", ">i4", "l", "q", "L", "f2", "g", "c16", "M8[D]", "m8[3ms]", "S2", "U2", "O"]
    return [
        *(np.arange(4).astype(code) for code in codes),
        *(base, base.T, base[::-1, ::2], np.broadcast_to(base[0], (3, 6)), base[:0], np.array(1.5)),
        np.ones(3, record),
        np.ones(3, record).view(np.recarray),
        np.array([(1, None)], [("n", "i4"), ("o", "O")]),
        np.ma.masked_array([1, 2], [True, False], fill_value=7),
        np.matrix([[1, 2]]),
        np.char.array(["a", "bc"]),
    ]


def numpy_values():
    scalars = [array[1] for array in numpy_arrays()[:13]]
    dtypes = [array.dtype for array in numpy_arrays()] + [np.dtype("f4", metadata={"unit": "m"})]
    classes = [
        np.bool_,
        np.int_,
        np.uint,
        np.longlong,
        np.float32,
        np.str_,
        np.ndarray,
        np.recarray,
    ]
    return [*scalars, np.ones(1, "u1,f4")[0], *dtypes, *classes]


def generators():
    names = ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"]
    made = [np.random.Generator(getattr(np.random, name)(7)) for name in names]
    made += [np.random.RandomState(7), np.random.RandomState(np.random.PCG64(7))]
    for generator in made:
        generator.standard_normal(3)
    return made


def frames():
    rng, pool = np.random.default_rng(0), pandas_data.samples()
    return [pandas_data.random_frame(rng, pool) for _ in range(100)]


def arrow_arrays():
    rng = np.random.default_rng(0)
    return [arrow_data.random_array(rng, 9, 1) for _ in range(100)]


def sparse_matrices():
    dense = np.array([[0, 1.5], [2, 0]])
    formats = ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"]
    return [
        cls(dense).asformat(f) for cls in (sparse.coo_array, sparse.coo_matrix) for f in formats
    ]


def defaults():
    """What each version makes in its own way: text as objects or not, zones by pytz or not."""
    times = pd.date_range("2021-10-31 01:30", periods=3, freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame({"text": ["a", "b", "é"], "kind": pd.Categorical(["x", "y", "x"])}, times)
    return [frame, list(times), [stamp.to_pydatetime() for stamp in times]]


def _same_arrays(expected, found):
    assert (found.dtype, found.dtype.type) == (expected.dtype, expected.dtype.type)
    assert found.shape == expected.shape and found.flags.writeable == expected.flags.writeable
    assert repr(found) == repr(expected)


def _same_values(expected, found):
    assert found is expected or (found == expected and repr(found) == repr(expected))
    assert not isinstance(expected, np.dtype) or found.metadata == expected.metadata


def _same_draws(expected, found):
    assert found.standard_normal(5).tolist() == expected.standard_normal(5).tolist()


def _same_frames(expected, found):
    assert repr(found.dtypes.tolist()) == repr(expected.dtypes.tolist())
    for axis in ("index", "columns"):
        a, b = getattr(expected, axis), getattr(found, axis)
        assert (type(b), b.dtype, b.names) == (type(a), a.dtype, a.names)
        assert repr(b.tolist()) == repr(a.tolist())
        assert getattr(b, "freq", None) == getattr(a, "freq", None)
    for position in range(expected.shape[1]):
        a, b = expected.iloc[:, position], found.iloc[:, position]
        assert repr(b.tolist()) == repr(a.tolist())


def _same_arrow(expected, found):
    assert found.equals(expected)


def _same_sparse(expected, found):
    assert (found @ found.T).toarray().tolist() == (expected @ expected.T).toarray().tolist()


def _same_defaults(expected, found):
    if isinstance(expected, list):
        assert [each.isoformat() for each in found] == [each.isoformat() for each in expected]
        assert found[0].astimezone(dt.timezone.utc).hour == 23
        return
    assert found.to_csv() == expected.to_csv() and found.index.freq == expected.index.freq
    assert str(found.index.tz) == "Europe/Berlin"
    assert found["text"].str.upper().tolist() == ["A", "B", "É"]
    assert found.groupby("kind", observed=True).size().to_dict() == {"x": 2, "y": 1}


GROUPS = {
    numpy_arrays: _same_arrays,
    numpy_values: _same_values,
    generators: _same_draws,
    frames: _same_frames,
    pandas_data.scalars: _same_values,
    arrow_arrays: _same_arrow,
    sparse_matrices: _same_sparse,
    defaults: _same_defaults,
}


def write(folder):
    for make in GROUPS:
        archiver.dump(make(), folder / make.__name__, compression="zstd", durable=False)


def check(folder):
    for make, compare in GROUPS.items():
        for trusted in ((), True):
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                loaded = archiver.load(folder / make.__name__, trusted=trusted)
            for expected, found in zip(make(), loaded, strict=True):
                assert type(found) is type(expected), (expected, found)
                compare(expected, found)
    base, turned = archiver.load(folder / "numpy_arrays")[14:16]
    assert np.shares_memory(base, turned)
    with archiver.open(folder / "defaults") as archive:
        assert archive.scan(0).read_all()["text"].to_pylist() == ["a", "b", "é"]


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
    print(np.__version__, pd.__version__, pa.__version__)
