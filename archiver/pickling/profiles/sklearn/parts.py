"""Read the numbers and arrays of a state, and refuse those of the wrong type, shape or range.

C code trusts the contents of index arrays. A file can make such an array share its memory with one
that a prediction writes to. So a check copies each value whose contents it relies on.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from archiver.checks import require

State = dict[str, Any]

NO_CATEGORIES = "a tree with categorical_features cannot be checked"
"""Its C code casts an input to the number of a bit, and relies on an encoder elsewhere for that."""


def full_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__name__}"


def is_a(value: Any, *classes: str) -> bool:
    """Whether a value is exactly of one of scikit-learn's classes with these names."""
    cls = type(value)
    return cls.__name__ in classes and cls.__module__.startswith("sklearn.")


def part(value: Any, what: str, *classes: str) -> State:
    """Return the attributes of an object that a model holds. They have passed their own checks."""
    require(is_a(value, *classes), f"{what} is not a {' or '.join(classes)}")
    return vars(value)


def whole(value: Any, what: str, least: int = 0, most: int = 2**31 - 1) -> int:
    if (type(value) is int or isinstance(value, np.integer)) and least <= value <= most:
        return int(value)
    raise ValueError(f"{what} is not a whole number from {least} to {most}")


def flag(value: Any, what: str) -> bool:
    require(type(value) in (bool, np.bool_), f"{what} is not True or False")
    return bool(value)


def width(state: State) -> int:
    """Return the number of features, which scikit-learn checks only if the attribute exists."""
    return whole(state["n_features_in_"], "n_features_in_", 1)


def check_stored(values: Any, what: str) -> None:
    """Refuse a view that repeats its items. Reading it could take far more than its bytes."""
    if not values.flags.forc:
        steps = sum((size - 1) * abs(step) for size, step in zip(values.shape, values.strides))
        require(steps + values.itemsize >= values.nbytes, f"{what} repeats its items")


def array(values: Any, what: str, kinds: str, *shape: int | None) -> Any:
    """Return an array with one of these dtype kinds and this shape, in which None is any size."""
    fits = type(values) is np.ndarray and values.dtype.kind in kinds and values.ndim == len(shape)
    fits = fits and all(wanted in (None, size) for wanted, size in zip(shape, values.shape))
    require(fits, f"{what} has the wrong type or shape")
    check_stored(values, what)
    return values


def own(state: State, name: str, kinds: str, *shape: int | None) -> Any:
    """Replace an array in a state with a private copy, and return the copy."""
    state[name] = array(state[name], name, kinds, *shape).copy("K")
    return state[name]


def check_range(values: Any, what: str, end: int, start: int = 0) -> None:
    # For the small arrays of a tree, `argmin` is several times faster than `min`.
    if (
        values.size
        and not start <= values.item(values.argmin()) <= values.item(values.argmax()) < end
    ):
        raise ValueError(f"{what} is out of range")


def check_branches(count: int, parents: Any, left: Any, right: Any) -> None:
    """Check that the nodes form a tree: each but the root has one parent, which is before it."""
    require(count == 2 * len(parents) + 1, "its nodes do not form a tree")
    early = np.count_nonzero(np.minimum(left, right) <= parents)
    require(not early, "a node's child is not after the node")
    children = np.concatenate((left, right))
    check_range(children, "a node's child", count)
    is_child = np.zeros(count, bool)
    is_child[children] = True
    require(np.count_nonzero(is_child) == count - 1, "a node has two parents")
