"""Save the features and split names of `datasets`, each as a class name and its arguments.

The library's own JSON form is never parsed from an archive: `Features.from_dict` looks up any name
in its module, and a `Value` calls whichever function of pyarrow its dtype names.
"""

from __future__ import annotations

import dataclasses
import re
from contextlib import suppress
from typing import Any

import datasets

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.core.saver import Saver

_NAMES = """
    Array2D Array3D Array4D Array5D Audio BioSequence BioStructure ClassLabel Image Json LargeList
    List Mesh Nifti Pdf Translation TranslationVariableLanguages Value Video
"""
_CLASSES = {name: cls for name in _NAMES.split() if (cls := getattr(datasets.features, name, None))}
_DTYPE = re.compile(
    r"null|bool|u?int(8|16|32|64)|float(16|32|64)?|double|date(32|64)"
    r"|(large_)?(binary|string|utf8)|(binary|string)_view"
    r"|(timestamp|duration|time32|time64)\[.*\]|decimal\d+\(.*\)"
)
_ATOMS = (str, int, bool, type(None))


def checked(feature: Any) -> Any:
    """Return a feature, if it has nothing but dicts and the instances of feature classes."""
    if type(feature) in (dict, datasets.Features):
        for name, inner in feature.items():
            expect(name, str)
            checked(inner)
    else:
        is_feature = dataclasses.is_dataclass(feature) and not isinstance(feature, type)
        require(is_feature and hasattr(feature, "_type"), "not a feature")
        if hasattr(feature, "feature"):
            checked(feature.feature)
    return feature


def _arguments(cls: type) -> list[str]:
    """A `ClassLabel`'s `names_file`, which it would open, is not a field and so not among these."""
    return [field.name for field in dataclasses.fields(cls) if field.init]


def _build_feature(loader: Loader | None, name: Any, arguments: Any) -> Any:
    require(expect(name, str) in _CLASSES, f"this version of datasets has no feature {name}")
    cls, given = _CLASSES[name], {}
    for key, value in expect(arguments, dict).items():
        if key not in _arguments(cls):  # Another version's setting, which must not be in use.
            require(value is None, f"this version of datasets has no {name}({key}=)")
        elif key == "feature":
            given[key] = checked(value)
        elif key == "dtype":
            require(_DTYPE.fullmatch(expect(value, str)), "unknown dtype")
            given[key] = value
        elif type(value) in (list, tuple):
            given[key] = type(value)(expect(item, *_ATOMS) for item in value)
        else:
            given[key] = expect(value, *_ATOMS)
    return cls(**given)


def _reduce_feature(feature: Any, saver: Saver) -> Any:
    cls = type(feature)
    args = cls.__name__, {name: getattr(feature, name) for name in _arguments(cls)}
    with suppress(ValueError, TypeError):
        if type(_build_feature(None, *args)) is cls:
            return kinds.datasets_feature, args
    return NotImplemented


def _reduce_features(features: Any, saver: Saver) -> Any:
    with suppress(ValueError):
        return kinds.datasets_features, (dict(checked(features)),)
    return NotImplemented


def _reduce_split(split: Any, saver: Saver) -> Any:
    if type(split) is datasets.NamedSplitAll:
        return kinds.datasets_split, (None,)
    is_plain = type(split) is datasets.NamedSplit
    return (kinds.datasets_split, (str(split),)) if is_plain else NotImplemented


def _build_split(loader: Loader, name: Any) -> Any:
    return datasets.NamedSplitAll() if name is None else datasets.NamedSplit(expect(name, str))


REDUCERS = {
    **dict.fromkeys(_CLASSES.values(), _reduce_feature),
    datasets.Features: _reduce_features,
    datasets.NamedSplit: _reduce_split,
}
RULES = kind_rules(
    datasets_feature=_build_feature,
    datasets_features=lambda loader, fields: datasets.Features(checked(expect(fields, dict))),
    datasets_split=_build_split,
)
