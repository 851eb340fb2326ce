import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from archiver.errors import UsageError
from archiver.training import next_item_pairs, with_negatives

pytestmark = pytest.mark.quick

LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view]
ROWS = st.lists(st.none() | st.lists(st.integers(-2, 3), max_size=4), max_size=6)


def as_text(rows):
    return [None if row is None else "::".join(map(str, row)) for row in rows]


@given(ROWS, st.integers(0, 2), st.sampled_from(LISTS), st.sampled_from(["string", "large_string"]))
def test_pairs_of_lists_and_of_text_with_empty_rows_slices_and_minus_one(rows, skip, lists, text):
    histories = [row and row[:-1] for row in rows[skip:]]
    targets = [item for row in rows[skip:] for item in (row or [])[1:]]

    column = pa.array(rows, lists(pa.field("element", pa.int16())))[skip:]
    history, flat = next_item_pairs(column)
    assert (history.type, flat.type) == (column.type, pa.int16())
    assert (history.to_pylist(), flat.to_pylist()) == (histories, targets)

    column = pa.array(as_text(rows), text)[skip:]
    history, flat = next_item_pairs(pa.chunked_array([column[:1], column[1:]]), "::")
    assert history.type == column.type and history.to_pylist() == as_text(histories)
    assert flat.to_pylist() == list(map(str, targets))


def test_pairs_of_other_columns():
    def pairs(*args):
        return [each.to_pylist() for each in next_item_pairs(*args)]

    assert pairs([[1, 2, 3, 4]]) == [[[1, 2, 3]], [2, 3, 4]]
    fixed = pa.array([[0, 0], [1, 2], None], pa.list_(pa.int8(), 2))[1:]
    assert pairs(fixed) == [[[1], None], [2]]
    assert pairs(pa.array(["a;b", "c"]).dictionary_encode(), ";") == [["a", ""], ["b"]]
    assert pairs(pa.array(["a;b", "c"], pa.string_view()), ";") == [["a", ""], ["b"]]
    hiding = pa.ListArray.from_arrays([0, 2, 4], [1, 2, 3, 4], mask=pa.array([True, False]))
    assert pairs(hiding) == [[None, [3]], [4]]


def test_negatives_follow_each_target():
    expected = [[1, 4, 5], [2, 6, 7]]
    assert with_negatives([1, 2], [4, 5, 6, 7], 2).to_pylist() == expected
    assert with_negatives([[1], [], [2]], [[4, 5], [6, 7]], 2).to_pylist() == expected
    targets = pa.array([0, 1, 2], pa.int32())[1:]
    assert with_negatives(targets, [4, 5, 6, 7], 2).type == pa.list_(pa.int32())
    for each in (targets, ["1", "2"], ["1;2", ""]):
        assert with_negatives(each, [4, 5, 6, 7], 2, ";").to_pylist() == ["1;4;5", "2;6;7"]
    assert with_negatives([1, 2], [], 0).to_pylist() == [[1], [2]]
    assert with_negatives(targets[:0], [], 3).to_pylist() == []


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (next_item_pairs, (["1;2"],), "its delimiter"),
        (next_item_pairs, ([1, 2],), "Pass lists"),
        (next_item_pairs, (["1"], ""), "delimiter must be"),
        (next_item_pairs, (5,), "not a column"),
        (with_negatives, ([1, 2], [3], 2), "need 4 negatives"),
        (with_negatives, ([1], ["x"], 1), "one type"),
        (with_negatives, ([1], [2], -1), "per_target"),
    ],
)
def test_wrong_arguments(function, args, message):
    with pytest.raises(UsageError, match=message):
        function(*args)
