"""A new table keeps the last row of a key, and warns that it dropped the others."""

import pandas as pd
import pyarrow as pa
import pytest

from archiver.tables import Session

pytestmark = pytest.mark.filterwarnings("error:the table has only")
COLUMNS = {"k": [1, 1, 2], "v": [1, 2, 3]}


@pytest.fixture
def session(tmp_path):
    with Session(root=tmp_path, max_workers=1) as session:
        yield session


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table])
def test_from_frame(session, make):
    with pytest.warns(UserWarning, match="only 2 of the 3 rows.*duplicate key.*key='k'") as caught:
        table = session.from_frame(make(COLUMNS), "k")

    assert [each.filename for each in caught] == [__file__]
    assert dict(table) == {1: {"v": 2}, 2: {"v": 3}}
    assert session.from_frame(make(COLUMNS), ["k", "v"]).count() == 3


@pytest.mark.parametrize("form", [list, tuple, iter])
def test_parallelize_with_a_key_that_comes_again_much_later(session, form):
    pairs = [(number, "first") for number in range(20_000)]
    assert session.parallelize(form(pairs), 3, include_key=True).count() == 20_000

    with pytest.warns(UserWarning, match="only 20,000 of the 20,001 rows"):
        table = session.parallelize(form([*pairs, (0.0, "last")]), 3, include_key=True)
    assert table.get(0) == "last"


def test_equal_values_and_updates_are_quiet(session):
    table = session.parallelize([7, 7])
    table.put_all([(0, "a"), (0, "b")])
    assert dict(session.parallelize(table, include_key=True)) == {0: "b", 1: 7}
