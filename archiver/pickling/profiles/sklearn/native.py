"""Check and set the states of the classes that keep their data in C: trees, distances, splines."""

from __future__ import annotations

from typing import Any

import numpy as np

from archiver.checks import require
from archiver.codecs.core.rules import expect
from archiver.codecs.scipy import fill_checked
from archiver.pickling.profiles.review import Review
from archiver.pickling.profiles.sklearn import names
from archiver.pickling.profiles.sklearn.parts import (
    NO_CATEGORIES,
    array,
    check_branches,
    check_range,
    full_name,
    whole,
)

_LEAF = -1
_NUMERIC_SPLIT = 0


def new_tree(cls: Any, features: Any, classes: Any, outputs: Any, *categories: Any) -> Any:
    """scikit-learn 1.10 adds the number of each feature's categories, which is -1 for numbers."""
    classes = array(classes, "n_classes", "i", whole(outputs, "n_outputs", 1))
    check_range(classes, "n_classes", 2**31, start=1)
    features = whole(features, "n_features", 1)
    for counts in categories:
        require(array(counts, "n_categories", "i", features).max() < 0, NO_CATEGORIES)
    fits = len(categories) == hasattr(cls, "_n_categories")
    require(fits, "another release of scikit-learn wrote it, so load it with that release")
    return cls.__new__(cls, features, classes, outputs, *categories)


def finish_tree(tree: Any, state: Any, review: Review) -> None:
    """`Tree.__setstate__` copies the arrays, and compares their dtypes and shapes."""
    from sklearn.tree._tree import NODE_DTYPE

    count = whole(expect(state, dict)["node_count"], "node_count", 1)
    nodes = array(state["nodes"], "nodes", "V", count)
    # It accepts the fields in any order, and then takes them by their place.
    require(nodes.dtype.names == NODE_DTYPE.names, "its nodes have other fields")
    array(state["values"], "values", "f", count, None, None)
    left, right = nodes["left_child"], nodes["right_child"]
    parents = (left != _LEAF).nonzero()[0]
    require(np.count_nonzero(right != _LEAF) == len(parents), "a node has only one child")
    check_branches(count, parents, left[parents], right[parents])
    check_range(nodes["feature"][parents], "a node's feature", tree.n_features)
    if "split_kind" in NODE_DTYPE.names:
        require((nodes["split_kind"][parents] == _NUMERIC_SPLIT).all(), NO_CATEGORIES)
    depth = whole(state["max_depth"], "max_depth", 0, count)
    tree.__setstate__(state)
    # `decision_path` takes only enough memory for paths of the declared depth.
    deeper = np.count_nonzero(tree.compute_node_depths() > depth + 1)
    require(not deeper, "it is deeper than its max_depth")


def finish_distance(distance: Any, state: Any, review: Review) -> None:
    power, vector, matrix = expect(state, tuple)
    array(matrix, "its matrix", "f", None, None)
    require(matrix.shape[0] == matrix.shape[1], "its matrix is not square")
    distance.__setstate__((expect(power, float), array(vector, "its vector", "f", None), matrix))


def finish_search_tree(tree: Any, state: Any, review: Review) -> None:
    """Check a KDTree or a BallTree. The children of node `i` are `2i + 1` and `2i + 2`."""
    data, order, nodes, bounds, leaf_size, levels, count, *counters, distance, weights = expect(
        state, tuple
    )
    rows, columns = array(data, "data", "f", None, None).shape
    require(rows and columns and len(counters) == 4, "it has no data")
    order = array(order, "idx_array", "i", rows).copy()
    check_range(order, "idx_array", rows)
    nodes = array(nodes, "node_data", "V", whole(count, "n_nodes", 1)).copy()
    array(bounds, "node_bounds", "f", 2 if type(tree).__name__ == "KDTree" else 1, count, columns)
    whole(leaf_size, "leaf_size", 1)
    if weights is not None:
        array(weights, "sample_weight", "f", rows)
    require(full_name(type(distance)) in names.DISTANCES, "its metric is not a known distance")
    distance._validate_data(data)

    # C code reads the fields by their place, so the names must be in the usual order.
    require(nodes.dtype.names == ("idx_start", "idx_end", "is_leaf", "radius"), "bad node_data")
    start, end, parents = (
        nodes["idx_start"],
        nodes["idx_end"],
        np.flatnonzero(nodes["is_leaf"] == 0),
    )
    left, right = 2 * parents + 1, 2 * parents + 2
    check_range(right, "a node's child", count)
    fits = (start[0], end[0]) == (0, rows) and ((start >= 0) & (start < end) & (end <= rows)).all()
    joined = (start[parents] == start[left]) & (end[left] == start[right])
    require(fits and (joined & (end[right] == end[parents])).all(), "a node has the wrong rows")
    tree.__setstate__(
        (data, order, nodes, bounds, leaf_size, levels, count, *counters, distance, weights)
    )


def finish_spline(spline: Any, state: Any, review: Review) -> None:
    """SciPy has named the attributes both with and without an underscore."""
    if type(state) is tuple:  # Its second item only says which library's arrays to return.
        inner, _ = state
        require(full_name(type(inner)) == names.INNER_SPLINE, "it does not hold a spline")
        state = vars(inner)
    state = {expect(name, str).lstrip("_"): value for name, value in expect(state, dict).items()}
    degree, knots = whole(state["k"], "k"), array(state["t"], "t", "f", None).copy()
    rows = len(array(state["c"], "c", "f", None, None))
    require(degree < len(knots) - degree - 1 <= rows, "its knots do not fit its coefficients")
    require(np.isfinite(knots).all() and (knots[:-1] <= knots[1:]).all(), "its knots are unsorted")
    extrapolate, axis = expect(state["extrapolate"], bool, str), whole(state["axis"], "axis", 0, 0)
    vars(spline).update(vars(spline.construct_fast(knots, state["c"], degree, extrapolate, axis)))


def finish_sparse(matrix: Any, state: Any, review: Review) -> None:
    """Plain pickles name SciPy's classes. Archives have a kind for them, with the same checks."""
    fill_checked(matrix, expect(state, dict))


def finish_distribution(distribution: Any, state: Any, review: Review) -> None:
    """Set up one of SciPy's distributions anew. Its `__setstate__` would run stored source."""
    from scipy import stats

    usual: Any = vars(stats).get(expect(expect(state, dict)["name"], str))
    fits = type(usual) is type(distribution)
    fits = fits and all(expect(state[end], int, float) == getattr(usual, end) for end in "ab")
    require(fits, "it is not one of the distributions in scipy.stats")
    seed = expect(state["_random_state"], np.random.RandomState, np.random.Generator)
    type(usual).__init__(distribution, **usual._updated_ctor_param() | {"seed": seed})
