"""`PerRank`: mark a value of which each rank has its own.

It is stored as plain data, `{KEY: [the value of rank 0, of rank 1, ...]}`, which needs no trust.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from archiver.checkpoints.nesting import replaced
from archiver.checkpoints.ranks import Ranks
from archiver.errors import UnpicklableError, printable
from archiver.names import public

KEY = "archiver.PerRank"
NAME_IN_STREAM = "builtins.dict"
"""A manifest that does not list this name has no `PerRank`. An ordinary dict needs no name."""

_pickled: ContextVar[dict[int, PerRank]] = ContextVar("pickled")


@public("archiver.checkpoints")
@dataclass(eq=False)
class PerRank:
    """Wraps a value of a state that differs between ranks, such as the random state.

    `Checkpoints.save` keeps the value of every rank. After `restore` or `restore_into`, `value` is
    what this rank saved. It works on one process too. It must be in dicts, lists and tuples: `save`
    refuses a `PerRank` that is inside any other object.

    Args:
        value: Anything that can be saved, except a distributed tensor.
    """

    value: Any

    def __reduce__(self) -> Any:
        _pickled.get({})[id(self)] = self
        return AllRanks([self.value]).__reduce__()

    def __copy__(self) -> PerRank:
        return PerRank(self.value)

    def __deepcopy__(self, memo: dict[int, Any]) -> PerRank:
        return PerRank(copy.deepcopy(self.value, memo))


class AllRanks:
    """The stored form of a `PerRank`."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter([(KEY, self.values)])


@contextmanager
def noting_pickled() -> Iterator[dict[int, PerRank]]:
    """Yield a dict that gets each `PerRank` which is pickled in the block, by its id."""
    token = _pickled.set({})
    try:
        yield _pickled.get()
    finally:
        _pickled.reset(token)


def check_places(pickled: dict[int, PerRank], state: Any, url: str) -> None:
    """Refuse a `PerRank` that `own_values` would not find, and so would leave as a dict."""

    def visit(value: Any, place: str) -> Any:
        pickled.pop(id(value), None)
        return value

    if pickled:
        with suppress(RecursionError):
            replaced(state, visit)
    if pickled:
        raise UnpicklableError(
            f"{url}: cannot save a PerRank that is inside another object, because it would not be "
            "restored. Keep it in dicts, lists and tuples, under keys that are text or integers."
        )


def own_values(state: Any, ranks: Ranks, skipped: list[str], place: str = "") -> Any:
    """Turn the stored forms in a loaded state into this rank's `PerRank`.

    The places of those that another number of ranks saved are added to `skipped`.
    """

    def change(value: Any, place: str) -> Any:
        if type(value) is not dict or len(value) != 1 or type(value.get(KEY)) is not list:
            return value
        if len(value[KEY]) == ranks.size:
            return PerRank(value[KEY][ranks.rank])
        skipped.append(place)
        return PerRank(None)

    try:
        return replaced(state, change, place, in_place=True)
    except RecursionError:
        return state


def skipped_message(url: str, skipped: list[str], size: int) -> str:
    return (
        f"{url}: this step was not saved by {size} rank{'s' * (size > 1)}, so the PerRank values "
        f"at {printable(', '.join(skipped) or 'the top')} were not restored. Set them yourself: "
        f"load(step) has those of the earlier ranks, in a list under the key {KEY!r}."
    )
