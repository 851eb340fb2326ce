"""Files that the old libraries wrote, and loaded values in the form of data/expected.json."""

import array
import collections
import datetime as dt
import decimal
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd

from archiver.foreign.graphlab import Graph, Image, SavedModel
from archiver.foreign.importing import import_files
from archiver.foreign.text.options import TextOptions

FOLDER = Path(__file__).parent / "data"
EXPECTED = json.loads((FOLDER / "expected.json").read_bytes())


def copied(name, folder):
    copy = shutil.copytree if (FOLDER / name).is_dir() else shutil.copyfile
    return Path(copy(FOLDER / name, folder / name))


def files_of(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def upload(name, backend):
    if (FOLDER / name).is_file():
        backend.write(name, (FOLDER / name).read_bytes())
    for inner, data in files_of(FOLDER / name).items():
        backend.write(f"{name}/{inner}", data)
    return backend.url(name)


def imported(old, new, trusted=()):
    """Do what `archiver import` does, in this process."""
    import_files([str(old)], str(new), trusted=trusted, options=TextOptions(), as_numpy=False)
    return new


def canonical(tagged):
    return json.dumps(tagged, sort_keys=True, separators=(",", ":"))


def cells(series):
    return [None if value is pd.NA or value is pd.NaT else value for value in series.tolist()]


def _column(values):
    digest = hashlib.sha256("".join(f"{canonical(value)}\n" for value in values).encode())
    return {"length": len(values), "missing": values.count(None), "sha256": digest.hexdigest()}


def _table(frame, *, sort=False):
    names = sorted(frame.columns) if sort else list(frame.columns)
    columns = [tagged(cells(frame[name])) for name in names]
    if sort and len(frame):
        columns = [*map(list, zip(*sorted(zip(*columns), key=canonical)))]
    found = [{"name": name, **_column(values)} for name, values in zip(names, columns)]
    return {"num_rows": len(frame), "columns": found}


def tagged(value):
    match value:
        case None | int() | str():
            return value
        case float():
            return {"float": repr(value)}
        case complex():
            return {"complex": [repr(value.real), repr(value.imag)]}
        case bytes():
            return {"bytes": value.hex()}
        case list():
            return [*map(tagged, value)]
        case tuple():
            return {"tuple": [*map(tagged, value)]}
        case set() | frozenset():
            return {type(value).__name__: sorted(map(tagged, value), key=canonical)}
        case collections.OrderedDict():
            return {"ordereddict": [[*map(tagged, pair)] for pair in value.items()]}
        case dict():
            pairs = ([*map(tagged, pair)] for pair in value.items())
            return {"dict": sorted(pairs, key=lambda pair: canonical(pair[0]))}
        case decimal.Decimal():
            return {"decimal": str(value)}
        case dt.datetime():
            offset = None if value.tzinfo is None else int(value.utcoffset().total_seconds())
            clock = value.replace(tzinfo=None).isoformat(timespec="microseconds")
            return {"datetime": [clock, offset]}
        case array.array(typecode="d"):
            return {"vector": [*map(repr, value)]}
        case np.ndarray():
            items = [repr(n) if type(n) is float else n for n in value.ravel().tolist()]
            return {
                "ndarray": {"dtype": str(value.dtype), "shape": [*value.shape], "values": items}
            }
        case Image():
            return {"image": {**vars(value), "data": value.data.hex()}}
        case pd.Series():
            return {"sarray": _column(tagged(cells(value)))}
        case pd.DataFrame():
            return {"sframe": _table(value)}
        case Graph():
            return {"sgraph": {name: _table(each, sort=True) for name, each in vars(value).items()}}
        case SavedModel():
            return {"model": None}
    raise TypeError(type(value))


def expected(name):
    """Return a sample's values as `tagged` gives them. A column's digest covers all its values."""

    def trimmed(node):
        if type(node) is list:
            return [*map(trimmed, node)]
        if type(node) is not dict:
            return node
        if "sha256" in node:
            return {
                key: node[key] for key in ("name", "length", "missing", "sha256") if key in node
            }
        return {key: None if key == "model" else trimmed(item) for key, item in node.items()}

    return trimmed(EXPECTED[name]["values"])
