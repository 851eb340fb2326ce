"""A model whose state has been changed is refused, or predicts without crashing."""

import copy
import copyreg
import io
import json
import pickle
import re
import signal
import sys
import types
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.cluster._kmeans import _kmeans_single_lloyd
from sklearn.utils import Bunch

import archiver
from archiver import kinds
from archiver.pickling.profiles.sklearn.checks import checks_of
from tests.helpers import python, round_trip
from tests.pickling.profiles import bending
from tests.pickling.profiles.bending import recipe
from tests.pickling.profiles.models import (
    CLASSES,
    CODES,
    INNER_SPLINES,
    SINCE_1_10,
    VARIANTS,
    X,
    Y,
    fitted,
    make,
)
from tests.pickling.test_trust import Reduces

pytestmark = pytest.mark.filterwarnings("ignore")

PROFILE = archiver.profiles.sklearn
FAR = 10**8
GONE = object()


def bent(name, path, new):
    """Return a model with one value replaced. `new` may be a function of the old value."""
    root = owner = recipe(fitted(name).model)
    *steps, last = (int(step) if re.fullmatch(r"-?\d+", step) else step for step in path.split("/"))
    for step in steps:
        owner = owner[step]
    if type(getattr(owner, "state", None)) is tuple:
        state = list(owner.state)
        state[last] = new(state[last])
        owner.state = tuple(state)
    elif new is GONE:
        del owner.state[last]
    else:
        owner[last] = new(owner[last]) if isinstance(new, types.LambdaType) else new
    return root


def put(field, place, value):
    def change(records):
        records[field][place] = value
        return records

    return change


def swap(one, other):
    """Let two fields change places, and keep their names and values."""

    def change(records):
        names = [{one: other, other: one}.get(name, name) for name in records.dtype.names]
        return records[names].astype([(name, records.dtype[name]) for name in names])

    return change


def part(name, attribute):
    return recipe(getattr(fitted(name).model, attribute))


TREE, BOOSTED = "DecisionTreeClassifier", "GradientBoostingClassifier"
HISTOGRAM, PREDICTOR = "categorical boosting", "_predictors/0/0"
ENCODER = "_preprocessor/transformers_/0/1"
SPLINE = "bsplines_/0/0" if INNER_SPLINES else "bsplines_/0"
NARROW = make("DecisionTreeRegressor").fit(X[:, :1], Y)
NUMERIC = (np.full(1, -1),) if SINCE_1_10 else ()
"""The last argument of a Tree with one feature, which has no categories."""

CASES = [
    (TREE, "tree_/nodes/left_child/0", FAR, "child is out of range"),
    (TREE, "tree_/nodes/right_child/0", 0, "child is not after"),
    (TREE, "tree_/nodes/right_child/0", 1, "two parents"),
    (TREE, "tree_/nodes/right_child/0", -1, "only one child"),
    (TREE, "tree_/nodes/feature/0", 4, "feature is out of range"),
    (TREE, "tree_/nodes/feature/0", -2, "feature is out of range"),
    (TREE, "tree_/nodes", swap("feature", "n_node_samples"), "other fields"),
    (TREE, "tree_/node_count", FAR, "nodes has the wrong"),
    (TREE, "tree_/max_depth", 1, "deeper than"),
    (TREE, "tree_/max_depth", 2**62, "max_depth is not"),
    (TREE, "n_features_in_", 1, "another number of features"),
    (TREE, "n_features_in_", GONE, "no 'n_features_in_'"),
    ("RandomForestClassifier", "estimators_/2/n_features_in_", 1, "another number of features"),
    (TREE, "is_categorical_", np.ones(1, bool), "categorical_features"),
    (BOOSTED, "estimators_/0/0/is_categorical_", np.ones(4, bool), "categorical_features"),
    ("RandomForestClassifier", "is_categorical_", np.ones(4, bool), "categorical_features"),
    ("RandomForestClassifier", "n_features_in_", 1, "another number of features"),
    (BOOSTED, "estimators_/0/0", NARROW, "another number of features"),
    (BOOSTED, "estimators_/1/0", make("DecisionTreeRegressor"), "no 'tree_'"),
    (BOOSTED, "estimators_/1/0", make("FrozenEstimator", NARROW), "a stage is not"),
    (BOOSTED, "n_trees_per_iteration_", 1, "estimators_ has the wrong"),
    (BOOSTED, "init_/class_prior_", lambda old: old[:1], "class_prior_ has the wrong"),
    (BOOSTED, "init_", make("LogisticRegression"), "init_ is not"),
    (BOOSTED, "_loss", part("binary boosting", "_loss"), "too many trees"),
    (HISTOGRAM, f"{PREDICTOR}/nodes/left/0", FAR, "child is out of range"),
    (HISTOGRAM, f"{PREDICTOR}/nodes/left/0", 0, "child is not after"),
    (HISTOGRAM, f"{PREDICTOR}/nodes/feature_idx/0", 3, "feature is out of range"),
    (HISTOGRAM, f"{PREDICTOR}/nodes/feature_idx/0", 2, "a number for a category"),
    (HISTOGRAM, f"{PREDICTOR}/nodes/bitset_idx/0", FAR, "bitset is out of range"),
    (HISTOGRAM, f"{PREDICTOR}/raw_left_cat_bitsets", lambda old: old[:, :1], "wrong type or shape"),
    (HISTOGRAM, f"{PREDICTOR}/nodes", swap("left", "count"), "other fields"),
    (HISTOGRAM, "_in_fit", True, "middle of a fit"),
    (HISTOGRAM, "_preprocessor/transformers_/1", lambda old: (*old[:2], ~old[2]), "drops or"),
    (HISTOGRAM, "_preprocessor/_transformer_to_input_indices/numerical", [], "bad columns"),
    (HISTOGRAM, "_preprocessor", fitted("PCA").model, "not a ColumnTransformer"),
    (HISTOGRAM, "_preprocessor", None, "not encoded"),
    (HISTOGRAM, "_bin_mapper/is_categorical_/2", 1, "not encoded"),
    (HISTOGRAM, f"{ENCODER}/unknown_value", -1e9, "code that is out of range"),
    (HISTOGRAM, f"{ENCODER}/encoded_missing_value", 1e9, "code that is out of range"),
    (HISTOGRAM, f"{ENCODER}/handle_unknown", "ignore", "code that is out of range"),
    (HISTOGRAM, f"{ENCODER}/dtype", np.int8, "code that is out of range"),
    (HISTOGRAM, f"{ENCODER}/_infrequent_enabled", True, "code that is out of range"),
    (HISTOGRAM, f"{ENCODER}/categories_/0", np.arange(257), "code that is out of range"),
    ("SVC", "_n_support/0", FAR, "_n_support is out of range"),
    ("SVC", "_dual_coef_", lambda old: old[:1], "_dual_coef_ has the wrong"),
    ("SVC", "_intercept_", lambda old: old[:1], "_intercept_ has the wrong"),
    ("SVC", "support_vectors_", lambda old: old[:1], "support_vectors_ has the wrong"),
    ("SVC with probabilities", "_probB", lambda old: old[:1], "_probB has the wrong"),
    ("precomputed SVC", "support_/0", FAR, "support_ is out of range"),
    ("SVR", "_impl", "c_svc", "would hide"),
    ("sparse SVR", "_effective_probability", True, "_probA has the wrong"),
    ("sparse SVR", "support_vectors_/indptr/1", FAR, "index is out of range"),
    ("deep KD-tree", "_tree/1", lambda old: old + 1, "idx_array is out of range"),
    ("deep KD-tree", "_tree/2", put("idx_end", -1, FAR), "wrong rows"),
    ("deep KD-tree", "_tree/2", put("is_leaf", -1, 0), "child is out of range"),
    ("deep KD-tree", "_tree/2", swap("idx_end", "is_leaf"), "bad node_data"),
    ("deep KD-tree", "_tree/3", lambda old: old[:1], "node_bounds has the wrong"),
    ("deep KD-tree", "_tree/11", lambda old: None, "not a known distance"),
    ("deep KD-tree", "n_neighbors", 0, "n_neighbors is not"),
    ("brute neighbors", "_y/0", 3, "label is out of range"),
    ("brute neighbors", "_fit_X", lambda old: old[:, :1].copy(), "_fit_X has the wrong"),
    ("brute neighbors", "metric", "precomputed", "two metrics differ"),
    ("brute neighbors", "effective_metric_params_/Y_norm_squared", np.ones(1), "unknown key"),
    ("KMeans", "cluster_centers_", lambda old: old[:, :1].copy(), "cluster_centers_ has the"),
    ("KMeans", "_n_threads", FAR, "not a number of workers"),
    ("BisectingKMeans", "_bisecting_tree/left/center", np.ones(1), "a center has the wrong"),
    ("Birch", "_subcluster_norms", np.ones(0), "_subcluster_norms has the wrong"),
    ("HDBSCAN", "_single_linkage_tree_/left_node/0", FAR, "link is out of range"),
    ("CountVectorizer", "vocabulary_/cat", FAR, "bad column"),
    ("DictVectorizer", "vocabulary_/size", -1, "bad column"),
    ("HashingVectorizer", "n_features", 0, "n_features is not"),
    ("MultiLabelBinarizer", "classes_/0", "the", "label twice"),
    ("OneHotEncoder", "_n_features_outs/3", 1, "does not fit"),
    ("OneHotEncoder", "categories_/3", lambda old: old[::-1], "unsorted"),
    ("rare categories", "_default_to_infrequent_mappings/0/0", FAR, "out of range"),
    ("SplineTransformer", f"{SPLINE}/k", 100, "knots do not fit"),
    ("PoissonRegressor", "_base_loss/closs", part(BOOSTED, "_loss")["closs"], "closs is not"),
    # What would be called, or read, in place of a part of the model.
    ("Ridge", "predict", np.float64, "would hide"),
    ("Ridge", "__array_interface__", {}, "which is not allowed"),
    ("Ridge", "steps", part(TREE, "tree_"), "cannot be checked there"),
    ("Ridge", "steps", part(HISTOGRAM, "_bin_mapper"), "cannot be checked there"),
    ("Pipeline", "steps/0", ("a", types.SimpleNamespace()), "SimpleNamespace, which is not"),
    ("Pipeline", "steps/0", ("a", Path("a")), "Path, which is not"),
    ("Pipeline", "steps/0", ("a", Bunch(__array_interface__="a")), "which is not allowed"),
    ("Pipeline", "steps/0", ("a", Bunch(transform=np.ndarray)), "not an estimator"),
    ("Pipeline", "memory", "cache", "memory=None"),
    ("FunctionTransformer", "func", np.ndarray, "the class ndarray"),
    ("FunctionTransformer", "kw_args", {"a": np.array([defaultdict(np.ndarray)])}, "class ndarray"),
    ("StackingClassifier", "stack_method_/0", "fit", "does not predict"),
    ("FixedThresholdClassifier", "response_method", "set_params", "does not predict"),
    ("SelectFromModel", "importance_getter", "fit.__globals__", "private attribute"),
    ("TfidfVectorizer", "input", "filename", "would open the files"),
    ("RandomForestClassifier", "n_jobs", FAR, "not a number of workers"),
]
if SINCE_1_10:
    CASES += [
        (TREE, "tree_/nodes/split_kind/0", 1, "categorical_features"),
        (TREE, "tree_/nodes", swap("split_kind", "missing_go_to_left"), "other fields"),
    ]
if INNER_SPLINES:
    CASES += [
        ("SplineTransformer", SPLINE, lambda old: make("Ridge"), "does not hold a spline"),
        ("Ridge", "bsplines_", part("SplineTransformer", "bsplines_")[0][0], "cannot be checked"),
    ]


@pytest.mark.parametrize(("name", "path", "new", "complaint"), CASES)
def test_a_bent_state_is_refused(name, path, new, complaint):
    model = bent(name, path, new)
    for data in (pickle.dumps(model), archiver.dumps(model)):
        with pytest.raises(archiver.RefusedError, match=complaint):
            archiver.loads(data, trusted=[PROFILE])


@pytest.mark.parametrize("name", ["AdaBoostRegressor", "BaggingRegressor", "IsolationForest"])
def test_a_tree_that_is_wider_than_its_ensemble_refuses_to_predict(name):
    wide = make("DecisionTreeRegressor").fit(np.tile(X, 50), Y)
    model = round_trip(bent(name, "estimators_/0", wide), trusted=[PROFILE])
    with pytest.raises(ValueError, match="expecting 200 features"):
        model.predict(X)


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_a_graph_of_neighbors_has_no_column_out_of_range(metric, form):
    model = make("KNeighborsTransformer").set_params(algorithm="brute", metric=metric).fit(form(X))
    huge = np.where(X.mean() < X, 1e308, -1e308)
    model._fit_X = form(huge)
    assert round_trip(model, trusted=[PROFILE]).transform(form(huge[:2])).indices.min() >= 0
    for changes in (
        {"_fit_X": form(X * np.nan)},
        {"metric": "nan_euclidean"},
        {"effective_metric_": "canberra"},
        {"effective_metric_params_": {"w": -np.ones(4)}},
        {"effective_metric_params_": {"p": np.nan}},
    ):
        vars(changed := copy.copy(model)).update(changes)
        with pytest.raises(archiver.RefusedError, match=r"not finite|could be NaN"):
            round_trip(changed, trusted=[PROFILE])


def test_listing_a_class_beside_the_profile_keeps_its_checks():
    data = archiver.dumps(bent(TREE, "tree_/nodes/feature/0", FAR))
    with pytest.raises(archiver.RefusedError):
        archiver.loads(data, trusted=[PROFILE, "sklearn.tree._tree.Tree", CLASSES[TREE]])


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (make("RadiusNeighborsClassifier", algorithm="brute", p=1).fit(X, Y), "input's width"),
        (make("KNeighborsTransformer", metric="precomputed").fit(X @ X.T), "precomputed"),
        (make("Pipeline", [("a", pd.DataFrame({"a": [1]}))]), "holds a DataFrame"),
        (make("Ridge", np.broadcast_to(np.array(None), (10**6, 10**6))), "repeats its items"),
        (Reduces(type(NARROW.tree_), (1, np.ones(1, int), 1, *NUMERIC)), "Tree fails"),
        (Reduces(type(NARROW.tree_), (FAR, np.ones(1, int), 1, np.full(1, -1))), "n_categories"),
        (Reduces(type(NARROW.tree_), (1, np.ones(1, int), FAR)), "n_classes has the wrong"),
        (Reduces(_kmeans_single_lloyd, ()), "may not be called"),
        (
            Reduces(torch._tensor._rebuild_from_type_v2, (_kmeans_single_lloyd, list, (), {})),
            "given a function",
        ),
    ],
)
def test_what_cannot_be_checked_is_refused(model, complaint):
    with pytest.raises(archiver.RefusedError, match=complaint):
        round_trip(model, trusted=[PROFILE])


def test_a_tree_of_the_other_reviewed_release_is_refused():
    other = () if SINCE_1_10 else (np.full(1, -1),)
    with pytest.raises(archiver.RefusedError, match="another release of scikit-learn"):
        round_trip(Reduces(type(NARROW.tree_), (1, np.ones(1, int), 1, *other)), trusted=[PROFILE])


if SINCE_1_10:

    @pytest.mark.parametrize("name", [TREE, "RandomForestRegressor", "ExtraTreesClassifier"])
    def test_a_tree_with_categories_is_refused(name):
        model = make(name, categorical_features=[1]).fit(CODES, Y % 2)
        for data in (archiver.dumps(model), pickle.dumps(model)):
            with pytest.raises(archiver.RefusedError, match="categorical_features"):
                archiver.loads(data, trusted=[PROFILE])


def test_the_source_in_a_distribution_is_not_run(tmp_path):
    search = recipe(fitted("search over distributions").model)
    frozen = search["param_distributions"]["C"]
    state = frozen.dist.__getstate__() | {
        "_parse_arg_template": f"open({str(tmp_path / 'ran')!r}, 'w')"
    }
    search["param_distributions"] = {
        "C": Reduces(
            copyreg._reconstructor,
            (type(frozen), object, None),
            vars(frozen)
            | {"dist": Reduces(copyreg._reconstructor, (type(frozen.dist), object, None), state)},
        )
    }
    loaded = archiver.loads(pickle.dumps(search), trusted=[PROFILE])
    assert 1 <= loaded.param_distributions["C"].rvs() <= 9
    assert not list(tmp_path.iterdir())


def refill(array, items):
    return Reduces(kinds.numpy_fill, (array, (items, True)))


class Trusted:
    def __setstate__(self, state):
        pass


@pytest.mark.parametrize("between", [None, Reduces(Trusted, (), 1)])
def test_a_change_after_the_state_is_seen(between):
    model = make("Pipeline", np.array([None]))
    with pytest.raises(archiver.RefusedError, match="the class ndarray"):
        round_trip([model, between, refill(model.steps, [np.ndarray])], trusted=[PROFILE, Trusted])


def test_a_later_dump_cannot_change_a_model():
    model, file = make("Pipeline", np.array([None])), io.BytesIO()
    with archiver.Pickler(file) as pickler:
        pickler.dump(model)
        pickler.dump(refill(Reduces(kinds.numpy_subclass, (np.ndarray, model.steps)), [np.ndarray]))
    file.seek(0)
    with archiver.Unpickler(file, trusted=[PROFILE]) as unpickler:
        loaded = unpickler.load()
        with pytest.raises(archiver.RefusedError, match="changes a checked model"):
            unpickler.load()
    assert loaded.steps.tolist() == [None]


def test_checked_indices_share_no_memory_with_the_rest_of_the_file():
    """A prediction may write to an array of the model, such as a `radius`."""
    neighbors, svm = fitted("brute neighbors").model, fitted("sparse SVR").model
    predictor = fitted(HISTOGRAM).model._predictors[0][0]
    held = [neighbors._y, svm.support_vectors_.indices, predictor.nodes]
    neighbors, svm, predictor, held = round_trip([neighbors, svm, predictor, held], trusted=PROFILE)
    checked = [neighbors._y, svm.support_vectors_.indices, predictor.nodes]
    assert not any(map(np.shares_memory, checked, held))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")
def test_no_bent_model_crashes_a_prediction():
    ensembles = ["RandomForestClassifier", "IsolationForest", "RandomTreesEmbedding"]
    by_checks = {tuple(checks_of(cls)): name for name, cls in sorted(CLASSES.items())}
    names = sorted({*by_checks.values(), *ensembles, *VARIANTS, "SplineTransformer"})
    jobs = [("checked", name, 25) for name in names]
    controls = [("unchecked", name, 200) for name in (TREE, "SVC")]
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # They do not survive a fork.
    done = python(Path(bending.__file__), json.dumps(jobs + controls), env=threads)
    found = json.loads(done.stdout.splitlines()[-1])
    results, crashes = found[: len(jobs)], found[len(jobs) :]
    assert {name: each for name, each in zip(names, results) if each["status"]} == {}, done.stderr
    assert sum(each["refused"] for each in results) > 300 < sum(each["loaded"] for each in results)
    # Without the profile, the same changes do end a process.
    assert {each["status"] & 0x7F for each in crashes} <= {signal.SIGSEGV, signal.SIGBUS}
