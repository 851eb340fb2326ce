"""Small fitted models: one of every estimator, and the variants that have other layouts."""

import inspect
import warnings
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy
import sklearn
from scipy import sparse, stats
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.feature_selection import chi2, f_classif
from sklearn.gaussian_process import kernels
from sklearn.model_selection import KFold, RepeatedKFold
from sklearn.pipeline import make_pipeline
from sklearn.utils import all_estimators, get_tags

SINCE_1_10 = np.lib.NumpyVersion(sklearn.__version__) >= "1.10.0"
INNER_SPLINES = np.lib.NumpyVersion(scipy.__version__) >= "1.18.0"
if not SINCE_1_10:
    from sklearn.experimental import enable_iterative_imputer  # noqa: F401

CLASSES = dict(all_estimators())
METHODS = """predict predict_proba decision_function transform score_samples apply decision_path
    kneighbors radius_neighbors"""

_rng = np.random.RandomState(0)
X = _rng.rand(48, 4) + 0.1
Y = np.arange(48) % 3 + 1
SPARSE = sparse.csr_matrix(X * (X > 0.4))
CODES = np.floor(X * 4)
TEXTS = [f"the {a} {b} sleeps" for a in ("red", "old", "big") for b in ("cat", "dog")] * 8
FRAME = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "city": pd.Categorical(list("xyzx") * 12)})
_SMALL = {
    "n_estimators": 3,
    "max_iter": 5,
    "n_components": 2,
    "n_clusters": 3,
    "cv": 2,
    "n_init": 1,
}

_NEEDED = {
    "OrthogonalMatchingPursuitCV": {"max_iter": 3},
    "PatchExtractor": {"patch_size": (2, 2)},
    "SpectralBiclustering": {"n_best": 2},
    "TSNE": {"max_iter": 250, "method": "exact"},
}


class Fitted(NamedTuple):
    model: Any
    data: Any


def make(name, *args, **options):
    parameters = inspect.signature(CLASSES[name].__init__).parameters
    small = {key: value for key, value in _SMALL.items() if key in parameters}
    return CLASSES[name](*args, **small | _NEEDED.get(name, {}) | options)


def _usual(name):
    """Return an estimator, its input and its target."""
    parameters = inspect.signature(CLASSES[name].__init__).parameters
    inner = make("Ridge" if "Regress" in name else "LogisticRegression")
    options = {}
    for key, value in {
        "estimator": inner.fit(X, Y),
        "estimators": [("inner", inner)],
        "steps": [("scale", make("StandardScaler")), ("inner", inner)],
        "transformers": [("scale", make("StandardScaler"), [0, 1])],
        "transformer_list": [("pca", make("PCA"))],
        "param_grid": {"C": [1, 2]},
        "param_distributions": {"C": [1, 2]},
        "dictionary": X[:3],
    }.items():
        if key in parameters and (
            parameters[key].default is inspect.Parameter.empty or name.endswith("Chain")
        ):
            options[key] = value
    if name == "SelfTrainingClassifier":
        options["estimator"] = inner
    model = make(name, **options)
    tags = get_tags(model)
    if name.startswith("MultiTask") or name.endswith(("Chain", "MultiOutputClassifier")):
        return model, X, np.c_[Y % 2, Y // 2]
    if name in ("CCA", "PLSCanonical", "PLSSVD", "MultiOutputRegressor"):
        return model, X, X[:, ::-1] ** 2
    if name in ("LabelBinarizer", "LabelEncoder"):
        return model, Y, None
    if name == "MultiLabelBinarizer":
        return model, [text.split() for text in TEXTS], None
    if name in ("DictVectorizer", "FeatureHasher"):
        return model, [{"text": text, "size": 2} for text in TEXTS], Y
    if name == "PatchExtractor":
        return model, X.reshape(3, 8, 8), None
    data = {"IsotonicRegression": X[:, 0], "KernelCenterer": X @ X.T}.get(name, X)
    data = TEXTS if name.endswith("Vectorizer") else CODES if tags.input_tags.categorical else data
    return model, data, Y % 2 if "Threshold" in name else Y


def _variants():
    forest = make("RandomForestClassifier")
    columns = [("n", make("SimpleImputer"), FRAME.columns[:2].tolist())]
    columns += [("c", make("OneHotEncoder", handle_unknown="ignore"), ["city"])]
    words = make("TfidfVectorizer", ngram_range=(1, 2), stop_words=["the"])
    kernel = kernels.Matern() ** 2 + kernels.WhiteKernel()
    return {
        "columns": (make_pipeline(make("ColumnTransformer", columns), forest), FRAME, Y),
        "text": (make_pipeline(words, make("SVC", probability=True)), TEXTS, Y),
        "sparse SVR": (make("SVR"), SPARSE, Y),
        "SVR without vectors": (make("SVR", epsilon=10), X, Y),
        "SVC with probabilities": (make("SVC", probability=True), X, Y),
        "precomputed SVC": (make("SVC", kernel="precomputed"), X @ X.T, Y),
        "best-first tree": (make("DecisionTreeRegressor", max_leaf_nodes=6), SPARSE, X[:, :2]),
        "pruned tree": (make("DecisionTreeClassifier", ccp_alpha=0.03), X, Y.astype(str)),
        "stump of a constant": (make("DecisionTreeRegressor"), X, Y * 0),
        "binary boosting": (make("GradientBoostingClassifier", loss="exponential"), SPARSE, Y % 2),
        "boosting from zero": (make("GradientBoostingRegressor", init="zero", loss="huber"), X, Y),
        "categorical boosting": (
            make("HistGradientBoostingClassifier", min_samples_leaf=2),
            FRAME,
            FRAME["city"].cat.codes,
        ),
        "boosting that stops by a score": (
            make("HistGradientBoostingRegressor", early_stopping=True, scoring="r2"),
            X,
            Y,
        ),
        "boosting with codes": (
            make("HistGradientBoostingRegressor", categorical_features=[1], min_samples_leaf=2),
            CODES,
            CODES[:, 1] % 2,
        ),
        "deep KD-tree": (make("KNeighborsClassifier", leaf_size=2, p=3), X, Y),
        "ball tree": (
            make(
                "RadiusNeighborsRegressor",
                radius=3,
                leaf_size=1,
                metric="mahalanobis",
                metric_params={"VI": np.eye(4)},
            ),
            X,
            Y,
        ),
        "brute neighbors": (make("KNeighborsClassifier", algorithm="brute", p=1), X, Y),
        "sparse neighbors": (make("KNeighborsClassifier"), SPARSE, Y),
        "cosine neighbors": (make("NearestNeighbors", metric="cosine"), X, Y),
        "rare categories": (make("OneHotEncoder", max_categories=3, drop="first"), CODES, Y),
        "encoded and expanded": (
            make_pipeline(make("OneHotEncoder"), make("PolynomialFeatures"), make("Ridge")),
            CODES,
            Y,
        ),
        "periodic splines": (make("SplineTransformer", extrapolation="periodic"), X, Y),
        "sparse periodic splines": (
            make("SplineTransformer", extrapolation="periodic", sparse_output=True),
            X,
            Y,
        ),
        "splines of a constant": (make("SplineTransformer"), X * [0, 1, 1, 1], Y),
        "kernels": (make("GaussianProcessRegressor", kernel, optimizer=None), X, Y),
        "isotonic calibration": (make("CalibratedClassifierCV", method="isotonic"), X, Y),
        "temperature": (make("CalibratedClassifierCV", method="temperature"), X, Y),
        "averaged SGD": (make("SGDClassifier", loss="log_loss", average=True), X, Y),
        "output as frames": (make("StandardScaler").set_output(transform="pandas"), X, Y),
        "search over steps": (
            make(
                "GridSearchCV",
                make_pipeline(make("SelectKBest", k=2), make("Ridge")),
                {"selectkbest__score_func": [chi2, f_classif], "ridge": [make("Lasso")]},
                scoring=["r2", "neg_mean_absolute_error"],
                refit="r2",
                cv=RepeatedKFold(n_splits=2, n_repeats=1),
            ),
            X,
            Y,
        ),
        "search over distributions": (
            make(
                "RandomizedSearchCV",
                make("SVC"),
                {"C": stats.loguniform(1, 9), "degree": stats.randint(1, 3)},
                n_iter=2,
                cv=KFold(2),
            ),
            X,
            Y,
        ),
    }


VARIANTS = _variants()


@cache
def fitted(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, data, target = VARIANTS.get(name) or _usual(name)
        model.fit(data) if target is None else model.fit(data, target)
        # scikit-learn takes short cuts if its input is the very array that the model holds.
        return Fitted(model, data.copy())


def predictions(model, data):
    """Yield a function for each way in which the model can predict."""
    for name in METHODS.split():
        if hasattr(model, name):
            yield lambda name=name: getattr(model, name)(data)
