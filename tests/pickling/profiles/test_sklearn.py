"""The profile loads scikit-learn's models as they were saved, and nothing but models."""

import io
import pickle
import pkgutil
import re
from functools import partial

import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import InconsistentVersionWarning

import archiver
from archiver.pickling.profiles.catalog import find
from archiver.pickling.profiles.sklearn import names
from tests.helpers import ROOT, python, round_trip
from tests.pickling.profiles.models import (
    CLASSES,
    FRAME,
    INNER_SPLINES,
    SINCE_1_10,
    TEXTS,
    VARIANTS,
    X,
    Y,
    fitted,
    make,
    predictions,
)
from tests.pickling.test_trust import Reduces

pytestmark = pytest.mark.filterwarnings("ignore")

PROFILE = archiver.profiles.sklearn
LEFT_OUT = {"PatchExtractor"}
ABSENT = {name for name in names.CLASSES if SINCE_1_10 and ".PassiveAggressive" in name} | {
    "scipy._lib.array_api_compat.numpy._aliases.asarray" if INNER_SPLINES else names.INNER_SPLINE
}
"""The names that only other releases of scikit-learn or SciPy have."""


def with_joblib(model):
    joblib.dump(model, file := io.BytesIO())
    return file.getvalue()


def results(model, data):
    for predict in predictions(model, data):
        result = predict()
        yield result.toarray() if sparse.issparse(result) else result


def assert_predicts_alike(loaded, name):
    model, data = fitted(name)
    assert type(loaded) is type(model) and vars(loaded).keys() == vars(model).keys()
    if name != "BernoulliRBM":  # Its score is random.
        for found, wanted in zip(results(loaded, data), results(model, data), strict=True):
            assert repr(found) == repr(wanted)


@pytest.mark.parametrize("name", [*sorted(CLASSES.keys() - LEFT_OUT), *VARIANTS])
def test_an_estimator_loads_and_predicts_as_before(name):
    model = fitted(name).model
    assert_predicts_alike(round_trip(model, trusted=[PROFILE]), name)
    assert type(archiver.loads(with_joblib(model), trusted=[PROFILE])) is type(model)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["columns", "text", "categorical boosting", "ball tree"])
@pytest.mark.parametrize("dumps", [with_joblib, pickle.dumps, partial(pickle.dumps, protocol=2)])
def test_a_model_loads_from_other_formats(name, dumps):
    assert_predicts_alike(archiver.loads(dumps(fitted(name).model), trusted=PROFILE), name)


@pytest.mark.parametrize("dumps", [archiver.dumps, with_joblib, pickle.dumps])
@pytest.mark.parametrize("dtype", [object, "string[python]", "string[pyarrow]", None])
def test_columns_may_be_given_as_an_index(dumps, dtype):
    columns = pd.Index(["city", "a", "b"], dtype=dtype, name="labels")[1:]
    step = make("SimpleImputer", missing_values=pd.NA)
    model = make("ColumnTransformer", [("fill", step, columns)]).fit(FRAME)
    loaded = archiver.loads(dumps(model), trusted=[PROFILE])
    pd.testing.assert_index_equal(loaded.transformers[0][2], columns)
    assert (loaded.transform(FRAME) == model.transform(FRAME)).all()


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(2),
        pd.Index([0.5, 1.5]),
        pd.Index(["a", None], dtype="string[python]"),
        pd.Index([1, 2], dtype="int64[pyarrow]"),
    ],
)
def test_other_pandas_objects_in_a_pickle_need_their_own_trust(index):
    frame = pd.DataFrame({"a": ["x", None]}, index)
    data, trusted = pickle.dumps([fitted("Ridge").model, frame]), [PROFILE]
    for _ in range(6):
        try:
            loaded = archiver.loads(data, trusted=trusted)
        except archiver.UntrustedError as error:
            trusted += error.names
    pd.testing.assert_frame_equal(loaded[1], frame)
    assert names.LABELS.intersection(trusted)


@pytest.mark.parametrize(
    ("length", "offset", "ends"),
    [(1, 0, [0, 99]), (2, 0, [0, 9, 1]), (99, 0, [0, 1]), (1, 99, [0, 1]), (1, -1, [0, 1])],
)
def test_labels_that_point_outside_their_bytes_are_refused(length, offset, ends):
    buffers = [None, pa.py_buffer(np.array(ends, "i8").tobytes()), pa.py_buffer(b"a")]
    bent = Reduces(
        pa.lib._restore_array, ((pa.large_string(), length, 0, offset, buffers, [], None),)
    )
    with pytest.raises(archiver.RefusedError, match="_restore_array refuses"):
        archiver.loads(pickle.dumps(bent), trusted=[PROFILE])


def test_the_docs_list_the_estimators_that_are_left_out():
    section = (ROOT / "docs/profiles.md").read_text().partition("### What is left out")[2]
    assert set(re.findall(r"The estimator `(\w+)`", section)) == LEFT_OUT
    for name in LEFT_OUT:
        with pytest.raises(archiver.UntrustedError, match=name):
            round_trip(fitted(name).model, trusted=[PROFILE])


def test_every_name_in_the_profile_exists():
    for name in PROFILE.names - ABSENT:
        assert pkgutil.resolve_name(name) is not None, name


def test_the_tests_install_no_release_that_was_not_reviewed():
    major, minor = names.CHECKED_VERSIONS[-1].split(".")
    assert f"scikit-learn<{major}.{int(minor) + 1}" in (ROOT / "setup.cfg").read_text().split()


def test_no_class_has_a_hook_that_was_not_reviewed():
    hooks = {
        "__del__",
        "__getattr__",
        "__getattribute__",
        "__hash__",
        "__setattr__",
        "__setstate__",
    }
    found = {
        f"{base.__name__}.{hook}"
        for name in names.CLASSES - ABSENT
        for base in find(name).__mro__[:-1]
        for hook in hooks
        if vars(base).get(hook) is not None
    }
    assert found == {
        *("BaseEstimator.__setstate__", "IsotonicRegression.__setstate__"),
        *("TreePredictor.__setstate__", "FrozenEstimator.__getattr__"),
        "MetadataRequest.__getattr__",
    }


def test_no_constructor_is_called(monkeypatch):
    data = archiver.dumps(fitted("columns").model)
    for cls in CLASSES.values():
        monkeypatch.setattr(cls, "__init__", lambda *_, **__: pytest.fail("it was called"))
    assert len(archiver.loads(data, trusted=[PROFILE])) == 2


def test_a_loaded_search_can_be_fitted_again():
    search = clone(fitted("search over distributions").model).set_params(random_state=0).fit(X, Y)
    for data in (archiver.dumps(search), pickle.dumps(search)):
        again = archiver.loads(data, trusted=[PROFILE]).fit(X, Y)
        assert again.cv_results_["params"] == search.cv_results_["params"]


def test_shared_estimators_stay_shared_and_parts_can_be_selected(tmp_path):
    model = fitted("VotingClassifier").model
    archiver.dump({"a": model, "b": model, "birch": fitted("Birch").model}, tmp_path / "run")
    loaded = archiver.load(tmp_path / "run", trusted=[PROFILE], mmap=True)
    assert loaded["a"] is loaded["b"]
    assert loaded["a"].named_estimators_.inner is loaded["a"].estimators_[0]
    birch = archiver.load(tmp_path / "run", trusted=[PROFILE], select="birch")
    assert_predicts_alike(birch, "Birch")


def test_a_later_dump_may_share_a_model_with_an_earlier_one(tmp_path):
    model = fitted("GradientBoostingRegressor").model
    with archiver.Pickler(tmp_path / "run") as pickler:
        pickler.dump(model)
        pickler.dump([model, np.array(["a", None])])
    with archiver.Unpickler(tmp_path / "run", trusted=[PROFILE]) as unpickler:
        first, second = unpickler
    assert second[0] is first and second[1].tolist() == ["a", None]


def split(text):
    return text.split()


@pytest.mark.parametrize(
    ("model", "function", "name"),
    [
        (make("FunctionTransformer", split), split, f"{__name__}.split"),
        (make("FunctionTransformer", partial(split)), split, f"{__name__}.split"),
        (make("CountVectorizer", tokenizer=split), split, f"{__name__}.split"),
        (make("FunctionTransformer", np.mean), np.mean, "numpy.mean"),
        (
            make("FunctionTransformer", sklearn.metrics.r2_score),
            sklearn.metrics.r2_score,
            "r2_score",
        ),
    ],
)
def test_a_function_in_a_model_needs_its_own_trust(model, function, name):
    with pytest.raises(archiver.UntrustedError) as caught:
        round_trip(model, trusted=[PROFILE])
    assert [each.endswith(name) for each in caught.value.names] == [True]
    loaded = round_trip(model, trusted=[PROFILE, function])
    assert repr(loaded) == repr(model)


def test_a_trusted_tokenizer_is_used():
    model = make("CountVectorizer", tokenizer=split).fit(TEXTS)
    loaded = round_trip(model, trusted=[PROFILE, split])
    assert (loaded.transform(TEXTS) != model.transform(TEXTS)).nnz == 0


class Wrapper(BaseEstimator):
    def __init__(self, model):
        self.model = model

    def __setstate__(self, state):
        vars(self).update(state, first=state["model"].predict(X[:1]))


def test_a_trusted_class_gets_finished_models():
    model = fitted("RandomForestClassifier").model
    pipeline = make("Pipeline", [("own", Wrapper(model))])
    assert round_trip(pipeline, trusted=[PROFILE, Wrapper])["own"].first == model.predict(X[:1])


@pytest.mark.quick
def test_the_error_says_when_a_profile_would_help():
    forest = fitted("RandomForestClassifier").model
    hint = re.escape("trusted=[archiver.profiles.sklearn] covers")
    with pytest.raises(archiver.UntrustedError, match=f"{hint} all of these names"):
        round_trip(forest)
    with pytest.raises(archiver.UntrustedError, match=f"{hint} 3 of these names"):
        round_trip([forest, split])
    for obj, trusted in (([forest, split], [PROFILE]), (partial(split), [])):
        with pytest.raises(archiver.UntrustedError) as caught:
            round_trip(obj, trusted=trusted)
        assert "profile" not in str(caught.value).replace(__name__, "")


@pytest.mark.parametrize("mistake", ["sklearn", archiver.profiles])
def test_a_near_miss_is_told_how_to_name_the_profile(mistake):
    with pytest.raises(archiver.UsageError, match=r"archiver\.profiles\.sklearn"):
        round_trip(1, trusted=[mistake])


def test_the_hint_imports_no_library_and_a_profile_can_be_pickled():
    assert pickle.loads(pickle.dumps(PROFILE)) is PROFILE
    script = """
        import sys, archiver
        assert archiver.loads(b"K\\1.", trusted=[archiver.profiles.sklearn]) == 1
        try:
            archiver.loads(b"\\x80\\2csklearn.tree._tree\\nTree\\n.")
        except archiver.UntrustedError as error:
            print("profiles.sklearn" in str(error), "sklearn" in sys.modules)
    """
    assert python(script).stdout == "True False\n"


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("RandomForestClassifier", "sklearn.tree._tree.Tree"),
        ("SVC", "sklearn.svm._classes.SVC"),
        ("KernelDensity", "sklearn.neighbors._kd_tree.KDTree"),
        ("HistGradientBoostingRegressor", "predictor.TreePredictor"),
    ],
)
def test_an_unchecked_version_refuses_the_classes_with_c_state(monkeypatch, name, refused):
    data, linear = (archiver.dumps(fitted(each).model) for each in (name, "Ridge"))
    monkeypatch.setattr(sklearn, "__version__", "1.90.0")
    with pytest.raises(archiver.UntrustedError, match=f"{refused}.*this is 1.90.0"):
        archiver.loads(data, trusted=[PROFILE])
    assert_predicts_alike(archiver.loads(linear, trusted=[PROFILE]), "Ridge")


def test_a_model_of_another_version_warns_as_usual(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sklearn.base, "__version__", "1.0")
        data = archiver.dumps(fitted("Ridge").model)
    with pytest.warns(InconsistentVersionWarning):
        archiver.loads(data, trusted=[PROFILE])
