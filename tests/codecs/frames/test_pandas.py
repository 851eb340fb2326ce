import datetime as dt
import json
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from dateutil import tz

import archiver
from archiver.errors import SelectionError
from tests.codecs.frames import pandas_data
from tests.codecs.frames.pandas_data import objects
from tests.fidelity.cases_columnar import Celsius
from tests.fidelity.exact import same
from tests.helpers import bytes_read, python, records, round_trip

POOL = {
    **pandas_data.samples(),
    "str": pd.array(["a", None, "naïve"], "str"),
    "str in Python": pd.array(["a", None], pd.StringDtype("python", np.nan)),
    "surrogate string": pd.array(["\udc80", None], "string[python]"),
    "arrow bytes": pd.arrays.ArrowExtensionArray(pa.array(["a", None], pa.large_binary())),
}


def scanned(obj, tmp_path, **options):
    archiver.dump(obj, tmp_path / "scanned", durable=False)
    with archiver.open(tmp_path / "scanned") as archive:
        return archive.scan(**options).read_all()


@pytest.mark.parametrize("name", POOL)
def test_each_kind_of_column_is_exact_wherever_it_stands(name):
    values = POOL[name]
    series = pd.Series(values, dtype=values.dtype, name=name)
    index = pd.Index(values, values.dtype, tupleize_cols=False)

    for obj in (series, series.to_frame(), series[:0], series.array, index, series.set_axis(index)):
        same(obj, round_trip(obj))
    assert round_trip(values.dtype) == values.dtype


def test_small_frames_take_one_chunk_each_and_load_as_their_own(tmp_path, either_read):
    columns = (pd.Series(values, dtype=values.dtype) for values in POOL.values())
    frames = [pd.concat({"a": column, "b": column}, axis=1) for column in columns]
    frames += [pd.DataFrame({"id": [n], "name": [f"user {n}"], "ok": [True]}) for n in range(2)]
    archiver.dump(frames, tmp_path, durable=False)
    stores = json.loads((tmp_path / "manifest.json").read_bytes())["content"]["stores"]
    loaded = archiver.load(tmp_path)

    assert max(len(store["chunks"]) for store in stores) == 1
    same(frames, loaded)
    loaded[-2].loc[0] = 7, "changed", False
    loaded[-2].columns.name = "changed"
    same(frames[-1], loaded[-1])


@pytest.mark.parametrize("seed", range(10))
def test_generated_frames_are_exact_and_can_be_scanned(seed, short_partitions, tmp_path):
    rng = np.random.default_rng(seed)
    frames = [pandas_data.random_frame(rng, POOL) for _ in range(20)]
    archiver.dump(frames, tmp_path / "a", compression=[None, "zstd"][seed % 2], durable=False)

    with archiver.open(tmp_path / "a") as archive, warnings.catch_warnings():
        same(frames, archive.load(trusted=seed > 6))
        warnings.filterwarnings("ignore", ".*the scan leaves out")
        for number, frame in enumerate(frames):
            table = archive.scan(number).read_all()
            table.validate(full=True)
            assert table.num_rows == len(frame)


@pytest.mark.parametrize("value", [*pandas_data.scalars(), tz.tzlocal()], ids=repr)
def test_scalars_offsets_and_zones_need_no_trust(value):
    loaded = round_trip(value)

    assert (type(loaded), repr(loaded)) == (type(value), repr(value))
    assert loaded is value or loaded == value
    assert getattr(loaded, "unit", None) == getattr(value, "unit", None)
    if isinstance(value, pd.offsets.BaseOffset):
        assert pd.Timestamp("2020-01-04") + loaded == pd.Timestamp("2020-01-04") + value


@pytest.mark.parametrize("dtype", ["f2", ">i4", ">c8", "g", "G", "S3"])
def test_rare_numpy_dtypes_are_exact(dtype):
    frame = pd.DataFrame(np.arange(6).reshape(3, 2).astype(dtype))

    same([frame, frame[0]], round_trip([frame, frame[0]]))


@pytest.mark.parametrize("trusted", [(), True])
def test_cycles_and_sharing_through_cells_and_attrs_hold(trusted):
    shared = ["shared"]
    frame = pd.DataFrame({"n": [1, 2], "cell": objects(shared, None)})
    frame.iat[1, 1], frame.attrs = [frame], {"self": [frame], "shared": shared}

    loaded, other = round_trip([frame, shared], trusted=trusted)

    assert loaded.iat[1, 1][0] is loaded and loaded._attrs["self"][0] is loaded
    assert loaded.iat[0, 1] is other


def test_loaded_frame_can_be_changed_and_is_not_fragmented():
    fixed = pd.SparseDtype | pd.ArrowDtype
    values = [each.take([0, -1]) for each in POOL.values() if not isinstance(each.dtype, fixed)]
    frame = pd.DataFrame({n: pd.Series(v, dtype=v.dtype) for n, v in enumerate(values * 20)})
    loaded = round_trip(frame)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded["new"] = 1
        for position in range(len(values)):
            loaded.iat[0, position] = loaded.iat[1, position]

    for position in range(len(values)):
        assert repr(loaded.iat[0, position]) == repr(frame.iat[1, position])


def test_wide_frame_is_exact_and_has_few_chunks(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((100, 600))).astype(dict.fromkeys(range(0, 600, 7), "f4"))
    archiver.dump(frame, tmp_path / "a")

    with archiver.open(tmp_path / "a") as archive:
        same(frame, archive.load())
        assert sum(len(store.chunks) for store in records(archive)) < 5
        assert archive.scan(columns=[14]).read_all()["14"].to_pylist() == frame[14].tolist()


class Tagged(pd.Series):
    _metadata = ["_name", "tag"]


class Stateful(pd.DataFrame):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.attrs["restored"] = True


def test_subclass_needs_only_its_own_name():
    series = Tagged([1, 2], name="n")
    series.tag = "kept"

    same(series, round_trip(series, trusted=Tagged))


def test_subclass_with_its_own_hooks_is_left_to_them():
    frame = Stateful({"at": pd.date_range("2020", periods=2, tz="UTC"), "s": ["a", "b"]})

    loaded = round_trip(frame, trusted=True)

    assert loaded.equals(frame) and loaded.attrs == {"restored": True}


def test_metadata_declared_on_one_frame_is_kept():
    frame = pd.DataFrame({"a": [1]})
    frame._metadata = ["source"]
    frame.source = "survey"

    assert round_trip(frame).source == "survey"


def test_arrow_extension_column_needs_only_its_class():
    heat = pa.ExtensionArray.from_storage(Celsius(), pa.array([1.0, None]))
    frame = pd.DataFrame({"heat": pd.arrays.ArrowExtensionArray(heat)})

    same(frame, round_trip(frame, trusted=Celsius))


def test_plain_pickle_of_a_frame_loads_with_trust():
    frame = pd.DataFrame({"a": [1], "b": ["x"]})

    same(frame, archiver.loads(pickle.dumps(frame), trusted=True))


def test_outline_shows_frames_and_series(tmp_path):
    frame = pd.DataFrame({"n": [1, 2], 7: ["a", "b"], "o": objects((), ())}, index=["x", "y"])
    archiver.dump([frame, frame["n"]], tmp_path / "a")

    with archiver.open(tmp_path / "a") as archive:
        whole, series = archive.outline().children.values()

    assert (whole.type, whole.shape) == ("pandas.DataFrame", (2, 3))
    assert whole.columns == [("n", "int64"), ("7", "str"), ("o", "object")]
    assert (series.type, series.dtype, series.shape) == ("pandas.Series", "int64", (2,))


def test_scan_gives_what_arrow_makes_of_a_frame(tmp_path, short_partitions):
    names = ["?", "u2", "f8", "M8[s]", "m8[ms]", "zone 2", "Int8", "boolean", "arrow list", "str"]
    picks = np.random.default_rng(0).integers(3, size=250)
    frame = pd.DataFrame({name: POOL[name].take(picks + (len(POOL[name]) > 3)) for name in names})
    frame["kind"] = pd.Categorical.from_codes(picks - 1, ["b", "a"], ordered=True)
    frame.index = pd.Index(picks, name="row")

    assert scanned(frame, tmp_path).equals(pa.Table.from_pandas(frame))


def test_scan_gives_the_index_after_the_columns(tmp_path):
    index = pd.MultiIndex.from_arrays([["x", None], [1, 2], [3, 4]], names=["site", None, "n"])

    table = scanned(pd.DataFrame({"n": [5, 6]}, index), tmp_path)

    assert table.to_pydict() == {
        "n": [5, 6],
        "site": ["x", None],
        "__index_level_1__": [1, 2],
        "__index_level_2__": [3, 4],
    }


def test_scan_shows_the_types_that_arrow_lacks(tmp_path):
    frame = pd.DataFrame(
        {
            "z": [1 + 2j, 3j],
            "span": POOL["interval"][:2],
            "month": pd.array(["1970-03", None], "period[M]"),
            "text": pd.Series(["a", np.nan], dtype=object),
        }
    )

    assert scanned(frame, tmp_path).to_pydict() == {
        "z": [[1, 2], [0, 3]],
        "span": [{"left": 0.5, "right": 1.5}, None],
        "month": [2, None],
        "text": ["a", None],
    }


def test_scan_leaves_out_python_objects_and_refuses_them_by_name(tmp_path):
    frame = pd.DataFrame({"n": [1], "when": objects(dt.date.min), "rule": objects(lambda: 0)})

    with pytest.warns(UserWarning, match="Python objects: 'when', 'rule'") as caught:
        assert scanned(frame, tmp_path).column_names == ["n"]
    with pytest.raises(SelectionError, match="'rule' holds Python objects"):
        scanned(frame, tmp_path, columns=["n", "rule"])

    assert caught[0].filename == __file__


def test_two_of_fifty_columns_and_one_of_two_frames_cost_their_own_bytes(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((20_000, 50))).add_prefix("c")
    archiver.dump({"big": frame, "small": frame[["c0"]]}, tmp_path / "a", durable=False)

    with archiver.open(tmp_path / "a") as archive:
        with bytes_read() as scan:
            archive.scan("big", columns=["c3", "c40"]).read_all()
        with bytes_read() as select:
            archive.load(select="small")

    assert 320_000 <= scan[0] < 325_000
    assert 160_000 <= select[0] < 165_000


def test_scan_and_select_work_without_the_library_that_load_names(tmp_path):
    frame = pd.DataFrame({"n": [1.0, None], "kind": pd.Categorical(["a", "b"])})
    archiver.dump({"pandas": frame, "polars": pl.from_pandas(frame), "k": 3}, tmp_path / "a")
    script = """
        import sys

        class Blocker:
            def find_spec(self, name, *rest):
                if name in ("pandas", "polars"):
                    raise ModuleNotFoundError(f"No module named {name!r}", name=name)

        sys.meta_path.insert(0, Blocker())
        import archiver

        with archiver.open(sys.argv[1]) as archive:
            assert archive.load(select="k") == 3
            for library in ("pandas", "polars"):
                assert archive.outline()[library].shape == (2, 2)
                found = archive.scan(library).read_all().to_pydict()
                assert found == {"n": [1, None], "kind": ["a", "b"]}
                try:
                    archive.load(select=library)
                except ModuleNotFoundError as error:
                    print(error)
    """
    first, second = python(script, tmp_path / "a").stdout.splitlines()

    assert "Install the package pandas" in first and "Install the package polars" in second
