"""The rule for each name in the profile: how its object is made, and what checks its state."""

from __future__ import annotations

import inspect
import sys
from functools import cache, partial
from types import MethodType
from typing import Any

import numpy as np
import sklearn
from sklearn.base import BaseEstimator
from sklearn.utils import Bunch, check_array

from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect
from archiver.pickling.parse.graph import IMMUTABLE
from archiver.pickling.profiles.catalog import find
from archiver.pickling.profiles.review import Finish, Review
from archiver.pickling.profiles.sklearn import names, native
from archiver.pickling.profiles.sklearn.checks import checks_of
from archiver.pickling.profiles.sklearn.parts import full_name
from archiver.pickling.profiles.sklearn.values import Entries, check_values

_NATIVE = names.DISTANCES | names.SEARCH_TREES | names.C_LOSSES | {names.TREE}
_FINISHERS: dict[str, Finish] = {
    **dict.fromkeys(names.SPARSE, native.finish_sparse),
    **dict.fromkeys(names.DISTRIBUTIONS, native.finish_distribution),
    **dict.fromkeys((names.SPLINE, names.INNER_SPLINE), native.finish_spline),
}


def objection(name: str) -> str:
    """Return why the installed scikit-learn cannot load a name safely, or "" if it can."""
    if ".".join(sklearn.__version__.split(".")[:2]) in names.CHECKED_VERSIONS:
        return ""
    if name in _NATIVE or (name in names.CLASSES and checks_of(find(name))):
        return (
            f"The profile knows the C code of scikit-learn {' and '.join(names.CHECKED_VERSIONS)}, "
            f"and this is {sklearn.__version__}, so it leaves out the classes that depend on it."
        )
    return ""


def rule(name: str, review: Review) -> Rule:
    if name in names.MAKERS:
        return review.rule(_new_native, _finish_native)
    if name == names.MULTINOMIAL:
        return Rule(_multinomial_loss, set_state=lambda loader, loss, state: loss)
    if name in names.LABELS:
        from archiver.pickling.profiles.sklearn import labels  # It imports pandas.

        return labels.rule(name, review)
    if name in names.METHODS:
        return Rule(value=_never_called)
    if name == names.GETATTR:
        return Rule(partial(_own_method, review))
    if name == names.VECTORIZE:
        return review.rule(lambda: object.__new__(np.vectorize), _finish_vectorize)
    if name == names.PARTIAL:
        return review.rule(lambda function: partial(_never_called), _finish_partial)
    found: Any = find(name)
    if name in names.CLASSES or name in names.FROZEN or name in _FINISHERS:
        return review.rule(lambda: object.__new__(found), _FINISHERS.get(name, _finish), found)
    if name == names.TREE:
        return review.rule(partial(native.new_tree, found), native.finish_tree, found)
    if name == names.BUNCH:
        return review.rule(lambda: Entries(), _finish_bunch, pairs=True)
    if name == names.TRIPLET:
        return Rule(lambda loader, *items: found._make(items), found)
    if name in names.C_LOSSES:
        return Rule(lambda loader, *args: found(*(expect(each, float) for each in args)), found)
    return review.function(found) if name in names.FUNCTIONS else Rule(value=found)


def _finish(model: Any, state: Any, review: Review) -> None:
    """Check and set the attributes of a class that is written in Python."""
    cls: Any = type(model)
    state = {} if state is None else expect(state, dict)
    state = dict(zip(map(sys.intern, state), state.values()))  # `intern` takes only text.
    for name in state:
        if name[:2] == "__":
            raise ValueError(f"it has the attribute {name}, which is not allowed")
    # Histogram boosting that stops early by a scorer leaves its own method in an attribute.
    method = state.get("_raw_predict")
    if rebinds := type(method) is MethodType and method == MethodType(_never_called, model):
        del state["_raw_predict"]
    for name in _reserved(cls).intersection(state):
        raise ValueError(f"its attribute {name} would hide the one that its class defines")
    if type(state.get("stack_method_")) is list:
        state["stack_method_"] = list(state["stack_method_"])
    check_values(model, state, review)
    for when, check in checks_of(cls):
        if when is None or when in state:
            check(model, state)
    if issubclass(cls, BaseEstimator):  # This warns if another version wrote the model.
        expect(state.get("_sklearn_version", ""), str)
        model.__setstate__(state)
    else:
        vars(model).update(state)
    if rebinds:
        model._raw_predict = model._raw_predict


@cache
def _reserved(cls: type) -> frozenset[str]:
    """Return the attributes of a class, less the constants that its constructor overrides."""
    defined = {name: value for base in cls.__mro__[::-1] for name, value in vars(base).items()}
    overridden = {*inspect.signature(defined["__init__"]).parameters}
    constants = {name for name, value in defined.items() if type(value) in IMMUTABLE}
    return frozenset(defined.keys() - (overridden & constants))


def _new_native(cls: Any) -> Any:
    known = isinstance(cls, type) and full_name(cls) in names.DISTANCES | names.SEARCH_TREES
    require(known, "it is given an unknown class")
    return cls.__new__(cls)


def _finish_native(obj: Any, state: Any, review: Review) -> None:
    is_distance = full_name(type(obj)) in names.DISTANCES
    (native.finish_distance if is_distance else native.finish_search_tree)(obj, state, review)


def _multinomial_loss(loader: Loader, cls: Any, checksum: Any, state: Any) -> Any:
    """This class has no data, so its state is ignored."""
    known: Any = find("sklearn._loss._loss.CyHalfMultinomialLoss")
    require(cls is known, "it is given another class")
    return known()


def _finish_bunch(entries: Any, state: Any, review: Review) -> None:
    """Ensembles keep their estimators by name in a Bunch. Like Bunch, this ignores the state."""
    for name, value in entries.items():
        require(expect(name, str)[:2] != "__", f"it has the entry {name}, which is not allowed")
        fits = type(value) is str or issubclass(type(value), BaseEstimator) or review.trusts(value)
        require(fits, f"its entry {name} is not an estimator")
    entries.__class__ = Bunch


def _never_called(*args: Any, **kwargs: Any) -> None:
    raise ValueError("a function is called that the profile has not loaded")


def _own_method(review: Review, loader: Loader, owner: Any, name: Any) -> MethodType:
    """Return an inert stand-in for a method in `names.METHODS`."""
    methods = {f"{full_name(base)}.{expect(name, str)}" for base in type(owner).__mro__}
    is_entropy = full_name(type(owner)) in names.DISTRIBUTIONS and name == "_entropy"
    if review.trusts(owner) or not (is_entropy or methods & names.METHODS):
        raise review.untrusted(names.GETATTR, f"on a {type(owner).__name__}")
    return MethodType(_never_called, owner)


def _finish_vectorize(function: Any, state: Any, review: Review) -> None:
    """It stays empty, since its distribution is set up anew."""
    method = expect(state, dict)["pyfunc"]
    if type(method) is not MethodType or method.__func__ is not _never_called:
        raise review.untrusted(names.VECTORIZE, "outside a distribution")


def _finish_partial(call: Any, state: Any, review: Review) -> None:
    """Histogram boosting stores a partial of `check_array`. Any other function must be trusted."""
    function, args, keywords, attributes = expect(state, tuple)
    require(not attributes, "it has attributes")
    if not review.trusts(function):
        require(function is check_array and not expect(args, tuple), "its function is not trusted")
        usual = {"dtype": [np.float64], "ensure_all_finite": False}
        require(expect(keywords, dict) == usual, "it has unusual arguments")
        keywords = usual
    call.__setstate__((function, args, dict(expect(keywords, dict)), None))
