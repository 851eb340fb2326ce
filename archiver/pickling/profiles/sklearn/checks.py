"""Check an estimator's state against the C code that its predictions reach.

That code trusts indices and sizes. SciPy likewise trusts the column numbers of the sparse matrices
that encoders and vectorizers put together. An estimator's parts have been checked before it is.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from numbers import Number
from typing import Any

import numpy as np
from scipy import sparse

from archiver.checks import require
from archiver.codecs.core.rules import expect
from archiver.pickling.profiles.sklearn.parts import (
    NO_CATEGORIES,
    State,
    array,
    check_branches,
    check_range,
    flag,
    is_a,
    own,
    part,
    whole,
    width,
)

Check = Callable[[Any, State], None]

_BY_BASE: dict[str, tuple[str | None, Check]] = {}
_MAX_CLUSTERS = 1 << 22  # The C code multiplies their number by 256 in an int.
_MAX_CODES = 256
_LABELS = "biufUSOMm"
_NUMBERS: tuple[type, ...] = (Number, np.generic, np.ndarray)
_LINKS = ("HalfLogitLink", "IdentityLink", "LogLink", "LogitLink")
_NEVER_NAN = "chebyshev cityblock euclidean infinity l1 l2 manhattan minkowski p sqeuclidean"
"""The metrics that give no NaN for finite points, if they have no weights."""


def _checks(bases: str, when: str | None = None) -> Callable[[Check], Check]:
    """Register a check for classes and their subclasses. A fitted one has the attribute `when`."""

    def register(check: Check) -> Check:
        _BY_BASE.update(dict.fromkeys(bases.split(), (when, check)))
        return check

    return register


@cache
def checks_of(cls: type) -> list[tuple[str | None, Check]]:
    return [_BY_BASE[base.__name__] for base in cls.__mro__[::-1] if base.__name__ in _BY_BASE]


@_checks("BaseDecisionTree", "tree_")
def _decision_tree(model: Any, state: State) -> None:
    """A tree checks the width of its input, even inside an ensemble."""
    # Otherwise a preprocessor from the file could change the input's shape after that check.
    require(state.get("is_categorical_") is None, NO_CATEGORIES)
    require(is_a(state["tree_"], "Tree"), "tree_ is not a Tree")
    require(state["tree_"].n_features == width(state), "tree_ has another number of features")


@_checks("BaseForest", "estimators_")
def _forest(model: Any, state: State) -> None:
    require(state.get("is_categorical_") is None, NO_CATEGORIES)
    for each in expect(state["estimators_"], list):
        require(width(vars(each)) == width(state), "a tree has another number of features")


@_checks("BaseLoss")
def _loss(loss: Any, state: State) -> None:
    part(state["link"], "link", *(("MultinomialLogit",) if loss.is_multiclass else _LINKS))
    wanted = f"Cy{type(loss).__name__}"
    require(is_a(state["closs"], wanted), f"closs is not a {wanted}")


def _is_multiclass(loss: Any) -> bool:
    require(type(loss).__module__ == "sklearn._loss.loss" and vars(loss), "its loss is unknown")
    return loss.is_multiclass


@_checks("_GeneralizedLinearRegressor", "_base_loss")
def _linear_model_with_loss(model: Any, state: State) -> None:
    require(not _is_multiclass(state["_base_loss"]), "its loss is one for classes")
    array(state["coef_"], "coef_", "f", None)
    require(isinstance(state["intercept_"], float | np.floating), "intercept_ is not a number")


@_checks("BaseGradientBoosting", "estimators_")
def _gradient_boosting(model: Any, state: State) -> None:
    """Its C code walks all the trees directly, and adds into the array that `init_` predicted."""
    trees = own(state, "estimators_", "O", None, whole(state["n_trees_per_iteration_"], "trees", 1))
    for each in trees.flat:
        tree = part(each, "a stage", "DecisionTreeRegressor")["tree_"]
        require(tree.n_features == width(state), "a tree has another number of features")
    start, columns = state["init_"], trees.shape[1]
    is_multiclass = _is_multiclass(state["_loss"])
    if type(start) is str and start == "zero":
        return
    is_classifier = is_a(model, "GradientBoostingClassifier")
    dummy = part(start, "init_", "DummyClassifier" if is_classifier else "DummyRegressor")
    whole(dummy["n_outputs_"], "n_outputs_ of init_", 1, 1)
    require(columns == 1 or (is_classifier and is_multiclass), "it has too many trees in a stage")
    if is_classifier:
        require(expect(dummy["_strategy"], str) == "prior", "init_ does not predict the prior")
        array(dummy["class_prior_"], "class_prior_", "f", columns if is_multiclass else 2)


@_checks("TreePredictor")
def _predictor(predictor: Any, state: State) -> None:
    from sklearn.ensemble._hist_gradient_boosting.common import PREDICTOR_RECORD_DTYPE as RECORD

    nodes = array(state["nodes"], "nodes", "V", None)
    require(nodes.dtype.names == RECORD.names, "its nodes have other fields")
    nodes = state["nodes"] = nodes.astype(RECORD, casting="same_kind")
    parents = np.flatnonzero(nodes["is_leaf"] == 0)
    check_branches(len(nodes), parents, nodes["left"][parents], nodes["right"][parents])
    sets = nodes["bitset_idx"][parents[nodes["is_categorical"][parents] != 0]]
    for name in ("raw_left_cat_bitsets", "binned_left_cat_bitsets"):
        check_range(sets, "a node's bitset", len(array(state[name], name, "u", None, 8)))


@_checks("BaseHistGradientBoosting", "_predictors")
def _histogram_boosting(model: Any, state: State) -> None:
    features = width(state)
    require("_in_fit" not in state, "it was saved in the middle of a fit")
    mapper = part(state["_bin_mapper"], "_bin_mapper", "_BinMapper")
    is_categorical = own(mapper, "is_categorical_", "bu", features)
    preprocessor = state["_preprocessor"]
    encoded = 0 if preprocessor is None else _check_preprocessor(preprocessor, features)
    require(not is_categorical[encoded:].any(), "a categorical feature is not encoded")
    stages = [list(expect(stage, list)) for stage in expect(state["_predictors"], list)]
    state["_predictors"] = stages
    for predictor in (each for stage in stages for each in stage):
        nodes = part(predictor, "a predictor", "TreePredictor")["nodes"]
        splits = nodes["is_leaf"] == 0
        check_range(used := nodes["feature_idx"][splits], "a node's feature", features)
        fits = is_categorical[used[nodes["is_categorical"][splits] != 0]].all()
        require(fits, "a node takes a number for a category")


def _check_preprocessor(preprocessor: Any, features: int) -> int:
    """The trees get its output unchecked, so it must be the one that `fit` sets up.

    Return the number of columns that it encodes. They come first in its output.
    """
    state = part(preprocessor, "_preprocessor", "ColumnTransformer")
    require(width(state) == features and state["transformer_weights"] is None, "bad _preprocessor")
    steps = [expect(step, tuple) for step in expect(state["transformers_"], list)]
    (first, encoder, chosen), (second, converter, others), *rest = steps
    require(all(expect(step[1], str) == "drop" for step in rest), "_preprocessor has a third step")
    require((expect(first, str), expect(second, str)) == ("encoder", "numerical"), "bad steps")
    _check_codes(part(encoder, "its encoder", "OrdinalEncoder"))
    call = part(converter, "its converter", "FunctionTransformer")
    function = expect(call["func"], partial).func
    fits = (function.__module__, function.__name__) == ("sklearn.utils.validation", "check_array")
    require(fits and call["kw_args"] is None, "its converter does more than check the input")
    chosen, others = (array(mask, "a mask", "b", features).copy() for mask in (chosen, others))
    require((chosen != others).all(), "_preprocessor drops or repeats a feature")
    state["transformers_"] = [(first, encoder, chosen), (second, converter, others), *rest]
    places = {first: np.flatnonzero(chosen).tolist(), second: np.flatnonzero(others).tolist()}
    stored = expect(state["_transformer_to_input_indices"], dict)
    require(all(expect(stored[name], list) == places[name] for name in places), "bad columns")
    state["_transformer_to_input_indices"] = stored | places
    if "feature_names_in_" in state:
        labels = own(state, "feature_names_in_", "O", features)
        require(all(isinstance(each, str) for each in labels), "a feature's name is not text")
    return len(places[first])


def _check_codes(state: State) -> None:
    """Each code becomes the number of a bit, so it must be NaN or from 0 to 255."""
    others = state["unknown_value"], state["encoded_missing_value"]
    fits = all(np.isnan(expect(each, float)) for each in others) and state["dtype"] is np.float64
    fits = fits and expect(state["handle_unknown"], str) == "use_encoded_value"
    fits = fits and not flag(state["_infrequent_enabled"], "_infrequent_enabled")
    categories = [array(each, "categories_", _LABELS, None) for each in state["categories_"]]
    fits = fits and all(len(each) <= _MAX_CODES for each in categories)
    require(fits, "its encoder could give a code that is out of range")
    state["categories_"] = categories


@_checks("BaseLibSVM", "support_vectors_")
def _support_vectors(model: Any, state: State) -> None:
    is_classifier = model._impl in ("c_svc", "nu_svc")
    counts = own(state, "_n_support", "i", None if is_classifier else 2)
    total, classes = len(own(state, "support_", "i", None)), len(counts)
    if is_classifier:
        check_range(counts, "_n_support", total + 1)
        require(classes > 1 and counts.sum() == total, "_n_support does not fit support_")
    pairs = classes * (classes - 1) // 2
    array(state["_intercept_"], "_intercept_", "f", pairs)
    vectors, kernel, is_sparse = state["support_vectors_"], state["kernel"], state["_sparse"]
    is_precomputed = callable(kernel) or expect(kernel, str, np.str_) == "precomputed"
    needed = flag(is_sparse, "_sparse") and flag(state["_effective_probability"], "probability")
    for name in ("_probA", "_probB"):
        size = len(array(state[name], name, "f", None))
        require(size == pairs or not (size or needed), f"{name} has the wrong length")
    if is_sparse:
        weights = state["_dual_coef_"]
        fits = all(sparse.issparse(each) and each.format == "csr" for each in (vectors, weights))
        fits = fits and not is_precomputed and vectors.shape == (total, width(state))
        require(fits and len(weights.data) == (classes - 1) * total, "its vectors do not fit")
        return
    array(state["_dual_coef_"], "_dual_coef_", "f", classes - 1, total)
    if not is_precomputed:
        array(vectors, "support_vectors_", "f", total, width(state))
        return
    rows = whole(expect(state["shape_fit_"], tuple)[0], "shape_fit_")
    check_range(state["support_"], "support_", rows)
    if callable(kernel):
        fits = not type(kernel).__module__.startswith("sklearn.")
        require(fits and len(state["_BaseLibSVM__Xfit"]) == rows, "its kernel cannot be checked")


@_checks("NeighborsBase", "_fit_method")
def _neighbors(model: Any, state: State) -> None:
    rows, data = whole(state["n_samples_fit_"], "n_samples_fit_", 1), state["_fit_X"]
    is_matrix = type(data) is np.ndarray or sparse.issparse(data)
    require(is_matrix and data.shape == (rows, width(state)), "_fit_X has the wrong shape")
    if state["n_neighbors"] is not None:
        whole(state["n_neighbors"], "n_neighbors", 1)
    if expect(state["_fit_method"], str, np.str_) != "brute":
        tree = state["_tree"]
        require(is_a(tree, "KDTree", "BallTree") and tree.data.shape == data.shape, "bad _tree")
    metric, effective = state["metric"], state["effective_metric_"]
    if callable(metric) and metric is effective:
        return
    # With "precomputed", the width of the input is not checked.
    kinds = {expect(each, str, np.str_) == "precomputed" for each in (metric, effective)}
    require(len(kinds) == 1, "its two metrics differ")
    is_graph = is_a(model, "KNeighborsTransformer", "RadiusNeighborsTransformer")
    require(not (is_graph and True in kinds), "a precomputed metric cannot be checked")
    for name in ("metric_params", "effective_metric_params_"):
        if state[name] is not None:
            state[name] = dict(expect(state[name], dict))
            require(state[name].keys() <= {"p", "w", "V", "VI"}, f"{name} has an unknown key")


@_checks("KNeighborsTransformer", "_fit_method")
def _neighbors_graph(model: Any, state: State) -> None:
    """After a distance of NaN, a search by brute force gives -1, which becomes a column number."""
    from sklearn.metrics._pairwise_distances_reduction import ArgKmin

    metric, data = state["effective_metric_"], state["_fit_X"]
    if state["_fit_method"] != "brute" or metric not in ArgKmin.valid_metrics():
        return
    options = state["effective_metric_params_"] or {}
    fits = metric in _NEVER_NAN.split() and state["metric"] != "nan_euclidean"
    fits = fits and options.get("w") is None and isinstance(options.get("p", 2), Number)
    require(fits and options.get("p", 2) > 0, "with this metric, a distance could be NaN")
    if not sparse.issparse(data):
        values = own(state, "_fit_X", "biuf", None, None)
    elif data.format == "csr":
        values = data.data = data.data.copy()
    else:
        return
    require(np.isfinite(values).all(), "_fit_X is not finite")


@_checks("KNeighborsClassifier RadiusNeighborsClassifier", "_fit_method")
def _neighbors_classifier(model: Any, state: State) -> None:
    if flag(state["outputs_2d_"], "outputs_2d_"):
        return
    classes = len(array(state["classes_"], "classes_", _LABELS, None))
    check_range(own(state, "_y", "i", state["n_samples_fit_"]), "a label", classes)
    if is_a(model, "RadiusNeighborsClassifier") and state["_fit_method"] == "brute":
        from sklearn.metrics._pairwise_distances_reduction import RadiusNeighborsClassMode

        metric = state["metric"]
        is_euclidean = (
            metric == "minkowski" and type(state["p"]) in (int, float) and state["p"] == 2
        )
        in_c = metric in RadiusNeighborsClassMode.valid_metrics() and not is_euclidean
        is_weighted = callable(state["weights"]) or expect(state["weights"], str) != "uniform"
        require(is_weighted or not in_c, "with this metric, it would not check its input's width")


@_checks("KernelDensity", "tree_")
def _kernel_density(model: Any, state: State) -> None:
    require(is_a(state["tree_"], "KDTree", "BallTree"), "tree_ is not a KDTree or a BallTree")


@_checks("_BaseKMeans", "cluster_centers_")
def _k_means(model: Any, state: State) -> None:
    centers = array(state["cluster_centers_"], "cluster_centers_", "f", None, width(state))
    whole(len(centers), "the number of clusters", 1, _MAX_CLUSTERS)


@_checks("BisectingKMeans", "_bisecting_tree")
def _bisecting_k_means(model: Any, state: State) -> None:
    nodes, seen = [state["_bisecting_tree"]], set()
    for node in nodes:  # It grows.
        require(id(node) not in seen, "its clusters do not form a tree")
        seen.add(id(node))
        cluster = part(node, "a cluster", "_BisectingTree")
        array(cluster["center"], "a center", "f", width(state))
        if cluster["left"] is not None:
            nodes += cluster["left"], cluster["right"]


@_checks("Birch", "subcluster_centers_")
def _birch(model: Any, state: State) -> None:
    centers = array(state["subcluster_centers_"], "subcluster_centers_", "f", None, None)
    array(state["_subcluster_norms"], "_subcluster_norms", "f", len(centers))


@_checks("HDBSCAN", "_single_linkage_tree_")
def _hdbscan(model: Any, state: State) -> None:
    links = own(state, "_single_linkage_tree_", "V", None)
    require(links.dtype.names[:2] == ("left_node", "right_node"), "its links have other fields")
    for side in links.dtype.names[:2]:
        check_range(links[side], "a link", 2 * len(links) + 1)


@_checks("IsotonicRegression", "X_thresholds_")
def _isotonic(model: Any, state: State) -> None:
    """Its `__setstate__` hands these to SciPy."""
    count = len(array(state["X_thresholds_"], "X_thresholds_", "f", None))
    array(state["y_thresholds_"], "y_thresholds_", "f", count)


@_checks("CountVectorizer DictVectorizer", "vocabulary_")
def _vocabulary(model: Any, state: State) -> None:
    _check_columns(state, "vocabulary_")


def _check_columns(state: State, name: str) -> None:
    columns = state[name] = dict(expect(state[name], dict))
    kinds = set(map(type, columns.values()))
    fits = all(each is int or issubclass(each, np.integer) for each in kinds)
    require(fits and set(columns.values()) == set(range(len(columns))), f"{name} has a bad column")


@_checks("FeatureHasher HashingVectorizer")
def _hasher(model: Any, state: State) -> None:
    whole(state["n_features"], "n_features", 1)


@_checks("MultiLabelBinarizer", "classes_")
def _multi_label(model: Any, state: State) -> None:
    labels = own(state, "classes_", _LABELS, None)
    require(len(set(labels)) == len(labels), "classes_ has a label twice")
    if state.get("_cached_dict") is not None:
        _check_columns(state, "_cached_dict")


@_checks("LabelBinarizer", "classes_")
def _label_binarizer(model: Any, state: State) -> None:
    _check_searchable(np.sort(own(state, "classes_", _LABELS, None)), "classes_")


def _check_searchable(labels: Any, what: str) -> None:
    """A binary search for one of the labels must not end after the last of them."""
    if labels.dtype.kind != "O":
        require(
            (labels.argsort(kind="stable") == np.arange(len(labels))).all(), f"{what} is unsorted"
        )
    elif len(labels) and labels[-1] is not None and not isinstance(labels[-1], str | bytes):
        last = labels[-1]
        require(np.ndim(last) == 0 and not isinstance(last, set | frozenset), f"bad {what}")
        if isinstance(last, _NUMBERS):
            numbers: list[Any] = [each for each in labels if isinstance(each, _NUMBERS)]
            require(not any(last < each for each in numbers), f"{what} is unsorted")


@_checks("OneHotEncoder", "categories_")
def _one_hot(model: Any, state: State) -> None:
    features = width(state)
    categories = [array(each, "categories_", _LABELS, None) for each in state["categories_"]]
    categories = state["categories_"] = [each.copy() for each in categories]
    require(len(categories) == features, "categories_ has the wrong length")
    for each in categories:
        _check_searchable(each, "categories_")
    sizes = [len(each) for each in categories]
    if flag(state["_infrequent_enabled"], "_infrequent_enabled"):
        name = "_default_to_infrequent_mappings"
        state[name] = mappings = list(expect(state[name], list))
        rare = state["_infrequent_indices"] = list(expect(state["_infrequent_indices"], list))
        require(len(mappings) == len(rare) == features, f"{name} has the wrong length")
        for column, mapping in enumerate(mappings):
            require((mapping is None) == (rare[column] is None), f"{name} lacks a column")
            if mapping is not None:
                mappings[column] = array(mapping, name, "i", sizes[column]).copy()
                check_range(mapping, name, sizes[column])
                sizes[column] = int(mapping.max()) + 1
    if state["_drop_idx_after_grouping"] is not None:
        for column, dropped in enumerate(own(state, "_drop_idx_after_grouping", "O", features)):
            if dropped is not None:
                whole(dropped, "a dropped category", 0, sizes[column] - 1)
                sizes[column] -= 1
    outs = [whole(each, "_n_features_outs") for each in expect(state["_n_features_outs"], list)]
    require(outs == sizes, "_n_features_outs does not fit categories_")
    state["_n_features_outs"] = list(state["_n_features_outs"])


@_checks("KBinsDiscretizer", "_encoder")
def _bins(model: Any, state: State) -> None:
    part(state["_encoder"], "_encoder", "OneHotEncoder")  # `transform` sets its `dtype`.


@_checks("PolynomialFeatures", "_max_degree")
def _polynomial(model: Any, state: State) -> None:
    flag(state["interaction_only"], "interaction_only")
    whole(state["_min_degree"], "_min_degree", 0, whole(state["_max_degree"], "_max_degree"))
