"""A call whose arguments lead back to its result gets them complete, as in pickle."""

from collections import Counter

import pandas as pd
import polars as pl
import pytest

import archiver


class Member:
    pass


class Group:
    def __init__(self, members):
        self.members = members

    def __reduce__(self):
        return Group, (self.members,)


@pytest.mark.parametrize(
    ("make", "members_of"),
    [
        (Counter, list),
        (Group, lambda group: group.members),
        (lambda m: pd.DataFrame({"a": pd.Categorical(m)}), lambda frame: list(frame["a"])),
        (lambda m: pd.DataFrame({"a": [1, 2, 3]}, m), lambda frame: list(frame.index)),
        (lambda m: pd.DataFrame([[1, 2, 3]], columns=m), lambda frame: list(frame.columns)),
        (lambda m: pl.Series(m, dtype=pl.Object), lambda series: series.to_list()),
    ],
)
@pytest.mark.parametrize("trusted", [True, [Member, Group]])
def test_members_that_refer_to_their_owner(make, members_of, trusted):
    members = [Member() for _ in range(3)]
    owner = make(members)
    for number, member in enumerate(members):
        member.owner, member.number = owner, number

    loaded = archiver.loads(archiver.dumps(owner), trusted=trusted)

    assert [member.number for member in members_of(loaded)] == [0, 1, 2]
    assert all(member.owner is loaded for member in members_of(loaded))


def test_argument_that_holds_the_result():
    group = Group([1])
    group.members += [group, (group,), 2]

    loaded = archiver.loads(archiver.dumps(group), trusted=[Group])

    assert loaded.members == [1, loaded, (loaded,), 2]


def test_polars_object_that_holds_its_series():
    box = []
    box.append(pl.Series([box], dtype=pl.Object))

    loaded = archiver.loads(archiver.dumps(box[0]))

    assert loaded[0][0] is loaded
