"""Check that a model holds only data, other parts of models, and what the caller trusts.

scikit-learn calls whatever has the right attribute. So a `SimpleNamespace` could pose as a step,
a `DataFrame` as an estimator, and the class `numpy.ndarray` as a function that makes pointers.
"""

from __future__ import annotations

import datetime
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from functools import cache, partial
from types import MethodType
from typing import Any

import numpy as np
from scipy import sparse

from archiver.checks import require
from archiver.pickling.parse.graph import IMMUTABLE
from archiver.pickling.profiles.review import Review
from archiver.pickling.profiles.sklearn import names
from archiver.pickling.profiles.sklearn.parts import State, check_stored, full_name

_SCALARS = (
    *(np.number, np.bool_, np.character, np.datetime64, np.dtype),
    *(complex, range, Decimal, Fraction),
    *(datetime.date, datetime.time, datetime.timedelta, np.random.RandomState, np.random.Generator),
)
_TYPES = (bool, complex, dict, float, int, list, object, str, np.bool_, np.object_, np.str_)
_RESULTS = "all_cv_results_ cv_results_"
_SEARCHES = f"best_params_ param_distributions param_grid {_RESULTS}"
_PLACES = {
    **dict.fromkeys((n for n in names.CLASSES if "._loss.loss." in n), "_base_loss _loss"),
    **dict.fromkeys(names.C_LOSSES, "closs _loss_function_"),
    **dict.fromkeys((*names.DISTANCES, names.INNER_SPLINE, names.VECTORIZE), ""),
    **dict.fromkeys(names.SEARCH_TREES, "_tree tree_"),
    **dict.fromkeys(names.DISTRIBUTIONS, "dist"),
    names.TREE: "tree_",
    names.SPLINE: "bsplines_",
    "sklearn.ensemble._hist_gradient_boosting.binning._BinMapper": "_bin_mapper",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor": "_predictors",
}
"""The classes that trust their callers, and the attributes whose owners check them."""
_FUNCTION_PLACES = {
    name: f"{places} {_SEARCHES if name in names.SCORES else ''}".split()
    for name, places in names.FUNCTIONS.items()
}
_SPECIAL = {
    *" ".join(_PLACES.values()).split(),
    *(place for places in _FUNCTION_PLACES.values() for place in places),
    "cv",
}
_METHODS = {"auto", "decision_function", "predict", "predict_log_proba", "predict_proba"}
_MAX_WORKERS = 4096


class Entries(dict[Any, Any]):
    """Stands in for a `Bunch`, which offers its entries as attributes, until they are checked."""


def check_values(model: Any, state: State, review: Review) -> None:
    for name, value in state.items():
        if name in _SETTINGS:
            _SETTINGS[name](name, value)
        if type(value) not in IMMUTABLE:
            _walk(value, name, f"{type(model).__name__}.{name}", review)
    review.repeat(check_values, model, state)


def _walk(root: Any, name: str, where: str, review: Review) -> None:
    place = name if name in _SPECIAL else ""
    pending, seen = [root], review.seen
    while pending:
        value = pending.pop()
        if (id(value), place) not in seen:
            seen[id(value), place] = value
            if not review.trusts(value):
                parts = _parts(value, place, where, review)
                pending += [each for each in parts if type(each) not in IMMUTABLE]


def _parts(value: Any, place: str, where: str, review: Review) -> Iterable[Any]:
    """Refuse a value that a model may not hold in this place, or return the values inside it."""
    cls: Any = type(value)
    if cls is np.ndarray:
        return _items(value, where, review)
    if cls in (list, tuple, set, frozenset):
        return value
    if cls is dict:
        return (*value, *value.values())
    if (name := _name(cls)) in _PARTS:
        fits = name not in _PLACES or place in _PLACES[name].split()
        require(fits, f"{where} holds a {cls.__name__}, which cannot be checked there")
        return value if name == names.TRIPLET else ()
    if isinstance(value, _SCALARS) or cls is Entries:
        return ()
    if cls is slice:
        return value.start, value.stop, value.step
    if cls in (OrderedDict, defaultdict):
        require(not getattr(value, "__dict__", None), f"{where} has a dict with attributes")
        return (*value, *value.values(), getattr(value, "default_factory", None))
    if cls is np.ma.MaskedArray and place in _RESULTS.split():
        require(vars(value)["_baseclass"] is np.ndarray, f"{where} has an unusual array")
        extra = [each for key, each in vars(value).items() if key != "_baseclass"]
        return (*_items(np.ndarray.view(value, np.ndarray), where, review), *extra)
    if sparse.issparse(value):
        return _sparse_parts(value, review)
    if cls is partial:  # Its rule has checked the function.
        return value.args, value.keywords
    if cls is MethodType and review.trusts(value.__func__):
        return ()
    if cls is type and (value in _TYPES or issubclass(value, np.number)):
        return ()
    if isinstance(value, type) and place == "cv" and "._split." in full_name(value):
        return ()
    if callable(value) and not isinstance(value, type) and hasattr(value, "__name__"):
        if place in _FUNCTION_PLACES.get(function := full_name(value), ()):
            return ()
        if function in _FUNCTION_PLACES:
            raise review.untrusted(function, f"in {where}")
    if (pandas := sys.modules.get("pandas")) and cls.__module__.startswith("pandas"):
        if isinstance(value, pandas.Index):
            return _items(value.to_numpy(), where, review) if value.dtype == object else ()
        if pandas.api.types.is_scalar(value) or pandas.api.types.is_extension_array_dtype(value):
            require(not hasattr(cls, "__len__"), f"{where} holds a {cls.__name__}")
            return ()
    what = f"the class {value.__name__}" if isinstance(value, type) else f"a {cls.__name__}"
    raise ValueError(f"{where} holds {what}, which is not part of a model")


_name = cache(full_name)
_PARTS = names.NAMES - names.SPARSE - names.LABELS - {names.PARTIAL}
"""The classes whose own rules check all that they hold."""


def _items(values: Any, where: str, review: Review) -> Iterable[Any]:
    if not values.dtype.hasobject or values.dtype.kind == "T":
        return ()
    require(values.dtype.kind == "O", f"{where} has records with objects in them")
    check_stored(values, where)
    review.freeze(values)
    return values.ravel().tolist()


def _sparse_parts(matrix: Any, review: Review) -> Iterable[Any]:
    """Its indices were checked when it was made. Copy them, for the reason given in `parts`."""
    review.freeze(matrix)
    attributes = vars(matrix)
    for name in attributes.keys() & {"indices", "indptr", "offsets"}:
        attributes[name] = np.array(attributes[name])
    if matrix.format == "coo" and "coords" in attributes:
        attributes["coords"] = tuple(map(np.array, attributes["coords"]))
    return attributes.values()


def _method_names(name: str, value: Any) -> None:
    """scikit-learn calls the methods that these name."""
    methods = value if type(value) in (list, tuple) else [value]
    fits = all(each is None or (type(each) is str and each in _METHODS) for each in methods)
    require(fits, f"{name} names a method that does not predict")


def _attribute_path(name: str, value: Any) -> None:
    is_private = isinstance(value, str) and "._" in f".{value}"
    require(not is_private, f"{name} names a private attribute")


def _no_files(name: str, value: Any) -> None:
    fits = isinstance(value, str) and value in ("content", "file")
    require(fits, "it would open the files that its input names. Save it with input='content'")


def _no_cache(name: str, value: Any) -> None:
    require(value is None, "a fit would unpickle the files in its cache. Save it with memory=None")


def _workers(name: str, value: Any) -> None:
    least = 1 if name == "_n_threads" else -_MAX_WORKERS
    fits = isinstance(value, int | np.integer) and least <= value <= _MAX_WORKERS
    require(fits or (value is None and name == "n_jobs"), f"{name} is not a number of workers")


_SETTINGS = {
    **dict.fromkeys(("response_method", "_response_method", "stack_method_"), _method_names),
    **dict.fromkeys(("n_jobs", "_n_threads"), _workers),
    "importance_getter": _attribute_path,
    "input": _no_files,
    "memory": _no_cache,
}
"""The attributes whose plain text or number can do harm, in whichever class has them."""
