# ruff: noqa: E501  (one case a line)
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from archiver.errors import SelectionError, UsageError
from archiver.training import BatchReader, SequenceDenseData

IDS = pa.list_(pa.int64())
MAP = pa.map_(pa.int32(), pa.float64())
VECTOR = pa.list_(pa.float32(), 2)
TENSOR = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[[1.0, 2.0]], [[3.0, 4.0]]]))


def plain(batch):
    return {name: tensor.tolist() for name, tensor in batch.to_dict().items()}


def dense(*rows):
    return {"values": list(rows)}


def jagged(values, lengths, **more):
    return {"values": values, "lengths": lengths, **more}


@pytest.mark.parametrize(
    ("column", "feature", "expected"),
    [
        ([0.5, 2.0], {}, dense([0.5], [2])),
        ([True, False], {}, dense([1], [0])),
        ([decimal.Decimal("1.5")], {}, dense([1.5])),
        (np.array([1.5], "f2"), {}, dense([1.5])),
        (pa.array([[1, 2], [3, 4]], VECTOR), {}, dense([1, 2], [3, 4])),
        (TENSOR, {}, dense([1, 2], [3, 4])),
        ([1, None], {"kind": "dense", "default": 0.5}, dense([1], [0.5])),
        (pa.array([None, [3, 4]], VECTOR), {"default": [1, 2]}, dense([1, 2], [3, 4])),
        (pa.array([None, None], VECTOR), {"default": 7}, dense([7, 7], [7, 7])),
        ([None, [None, 4.0]], {"kind": "dense", "default": 0}, dense([0, 0], [0, 4])),
        (["1,2.5", None], {"kind": "dense", "delimiter": ",", "default": "3,4"}, dense([1, 2.5], [3, 4])),
        (["1.5", "", None], {"kind": "dense", "default": 0}, dense([1.5], [0], [0])),
        ([[], [1, 2]], {"kind": "dense", "default": [3, 4]}, dense([3, 4], [1, 2])),
        ([[[1.0, 2.0], None], []], {"default": 7}, jagged([[1, 2], [7, 7]], [2, 0])),
        ([3, None, 5], {}, jagged([3, 5], [1, 0, 1])),
        (pa.array([3, None], pa.uint8()), {"default": -1}, jagged([3, -1], [1, 1])),
        (pa.array([2**64 - 1], pa.uint64()), {}, jagged([-1], [1])),
        (pa.array([7, 9, 7]).dictionary_encode(), {}, jagged([7, 9, 7], [1, 1, 1])),
        ([3.0, None], {"kind": "sparse"}, jagged([3], [1, 0])),
        (["12", "", None], {"kind": "sparse"}, jagged([12], [1, 0, 0])),
        ([[1, None, 2], None, []], {}, jagged([1, 2], [2, 0, 0])),
        ([None, [1], [], None], {"default": [8, 9]}, jagged([8, 9, 1, 8, 9], [2, 1, 0, 2])),
        (pa.array([[1], None], pa.list_view(pa.int8())), {}, jagged([1], [1, 0])),
        (["3; 4", ""], {"kind": "sparse", "delimiter": ";"}, jagged([3, 4], [2, 0])),
        (pa.array([{1: 0.5, 2: None}, None], MAP), {}, jagged([1, 2], [2, 0], weights=[0.5, 1])),
        (pa.array([None, {1: 2}], MAP), {"default": {5: 0.5}}, jagged([5, 1], [1, 1], weights=[0.5, 2])),
        (pa.array([None, {"1": 2}], pa.map_(pa.string(), pa.int8())), {"default": 0}, jagged([0, 1], [1, 1], weights=[1, 2])),
        (["3;4;5", None, ""], {"delimiter": ";"}, jagged([3, 4, 5], [3, 0, 0], key_lengths=[1] * 3)),
        (["3,4;;5", None], {"delimiter": (";", ","), "default": "0"}, jagged([3, 4, 5, 0], [3, 1], key_lengths=[2, 0, 1, 1])),
        ([["3,4", "5"]], {"delimiter": ","}, jagged([3, 4, 5], [2], key_lengths=[2, 1])),
        ([[1, None], None], {"kind": "sequence_sparse"}, jagged([1], [2, 0], key_lengths=[1, 0])),
        ([[0.5, 1.0], None], {}, jagged([[0.5], [1]], [2, 0])),
        ([[[1.0, 2.0], [3.0, 4.0]], [], None], {}, jagged([[1, 2], [3, 4]], [2, 0, 0])),
        ([None, [[1.0, 2.0]]], {"default": 0}, jagged([[0, 0], [1, 2]], [1, 1])),
        (["1,2;3,4"], {"kind": SequenceDenseData, "delimiter": [";", ","]}, jagged([[1, 2], [3, 4]], [2])),
    ],
)  # fmt: skip
def test_a_column_becomes_a_feature(column, feature, expected, batch_of):
    batch = batch_of({"c": column}, features={"x": {"column": "c", **feature}})
    assert plain(batch) == {f"x.{name}": values for name, values in expected.items()}


BAGS = st.lists(st.none() | st.lists(st.none() | st.integers(-9, 9), max_size=3), max_size=3)


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.lists(st.none() | BAGS, max_size=5), min_size=1, max_size=3),
    st.integers(1, 4),
    st.sampled_from([None, [[7], [8, 9]]]),
    st.sampled_from([None, 1]),
)
def test_sequences_are_what_a_loop_over_the_rows_gives(saved, tables, size, default, seed):
    path = saved([pa.table({"x": pa.array(rows, pa.list_(IDS))}) for rows in tables])
    options = {"features": {"x": {"default": default}}, "reserves": "x", "seed": seed}
    seen = []
    for batch in BatchReader(path, size, **options):
        seen += (rows := batch.reserves.get()["x"].to_pylist())
        rows = [default or [] if row is None else row for row in rows]
        rows = [[[n for n in bag or [] if n is not None] for bag in row] for row in rows]
        assert plain(batch) == {
            "x.values": [n for row in rows for bag in row for n in bag],
            "x.key_lengths": [len(bag) for row in rows for bag in row],
            "x.lengths": [len(row) for row in rows],
        }
        ids = batch.sparse_features["__BASE__"]
        assert ids.lengths().tolist() == [sum(map(len, row)) for row in rows]
    assert sorted(map(repr, seen)) == sorted(repr(row) for rows in tables for row in rows)


def test_a_width_is_known_though_the_first_rows_have_no_vector(saved):
    vector = pa.list_(pa.float32())
    schema = pa.schema({"x": vector, "y": pa.list_(vector)})
    rows = [{"x": [None], "y": [[]]}, {"x": [[1, 2]], "y": [[[3, 4, 5]]]}]
    features = {"x": {"kind": "dense", "default": 0}, "y": {}}
    first, _ = BatchReader(saved([pa.table(row, schema) for row in rows]), 1, features=features)
    assert plain(first)["x.values"] == [[0, 0]] and first.to_dict()["y.values"].shape == (0, 3)


def test_the_row_numbers_of_a_filtered_frame_are_no_feature(saved):
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0]})
    (batch,) = BatchReader([saved(frame.iloc[[2, 0, 1]]), saved(frame[:1])], 4)
    assert plain(batch) == {"x.values": [[3], [1], [2], [1]]}


def test_frames_of_pandas_and_polars(saved):
    columns = {"price": [1.5, 2.0], "item": [7, 8], "click": [True, False], "w": [1, 3]}
    for frame in (pd.DataFrame(columns), pl.DataFrame(columns)):
        (batch,) = BatchReader(saved(frame), 2, labels="click", sample_weights=["w"])
        assert {name: (t.dtype, t.tolist()) for name, t in batch.to_dict().items()} == {
            "price.values": (torch.float32, [[1.5], [2]]),
            "item.values": (torch.int64, [7, 8]),
            "item.lengths": (torch.int32, [1, 1]),
            "click": (torch.int64, [1, 0]),
            "w": (torch.float32, [1, 3]),
        }


@pytest.mark.parametrize(
    ("column", "feature", "message"),
    [
        (["Oslo"], {}, "text, which needs a kind or a delimiter"),
        (["3;x"], {"delimiter": ";"}, "'x' as a scalar of type int64"),
        ([1], {"delimiter": ";"}, "no text for a delimiter"),
        ([{"a": 1}], {}, "not numbers"),
        (pa.array([1], pa.timestamp("s")), {}, "not numbers"),
        ([1.5], {"kind": "sparse"}, "truncated"),
        ([[[1]]], {"kind": "sparse"}, "nested too deeply"),
        ([[[[1]]]], {}, "nested too deeply"),
        (pa.array([{1: 2}], MAP), {"kind": "dense"}, "nested too deeply"),
        ([1.0, None], {}, "no default"),
        (pa.array([None], pa.float32()), {}, "no default"),
        ([[1.0, None]], {"kind": "dense"}, "one number as the default"),
        ([[1.0], [2.0, 3.0, 4.0], [5.0, 6.0]], {"kind": "dense"}, "two widths, 3 and 1"),
        (pa.array([[1, 2]], VECTOR), {"default": [1, 2, 3]}, r"default \[1, 2, 3\] does not fit"),
        ([1], {"default": "none"}, "does not fit"),
        ([1], {"kind": "bag"}, "not one of dense, sparse"),
        ([1], {"colum": "c"}, "not a dict with keys"),
        ([1], {"delimiter": ""}, "its delimiter"),
        ([1], {"group": 1}, "its group"),
    ],
)
def test_what_cannot_be_a_feature_is_named(column, feature, message, batch_of):
    with pytest.raises(UsageError, match=message) as caught:
        batch_of({"x": column}, features={"x": feature})
    assert "'x'" in str(caught.value)


def test_wrong_labels_and_columns(batch_of):
    for column, message in [([1, None], "has nulls"), (["a"], "text"), ([[1]], "not numbers")]:
        with pytest.raises(UsageError, match=f"'y' cannot be in labels=: .*{message}"):
            batch_of({"y": column}, labels=["y"])
    with pytest.raises(SelectionError, match="nearest: 'click'"):
        batch_of({"click": [1]}, labels=["clicks"])
    with pytest.raises(UsageError, match="no columns to read"):
        batch_of({"x": [1]}, features=[])
