"""The dtypes of polars, as a class's name and its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import polars as pl

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core import table
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.errors import translates_errors

_CLASSES = {name: getattr(pl, name) for name in table.POLARS_DTYPES.split() if hasattr(pl, name)}


@translates_errors
def refusals() -> Iterator[None]:
    """Report what polars refuses as bad data. Its panics do not even derive from Exception."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise ValueError(f"polars refuses it ({error})") from error


def checked(dtype: Any) -> Any:
    is_class = isinstance(dtype, type) and issubclass(dtype, pl.DataType)
    require(is_class or isinstance(dtype, pl.DataType), "not a dtype")
    return dtype


def _categories(dtype: Any) -> tuple[Any, ...]:
    pool = getattr(dtype, "categories", None)
    if pool is None or pool.is_global():
        return ()
    return pool.name(), pool.namespace(), pool.physical()


_ARGUMENTS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "Array": lambda dtype: (dtype.inner, dtype.size),
    "Categorical": _categories,
    "Datetime": lambda dtype: (dtype.time_unit, dtype.time_zone),
    "Decimal": lambda dtype: (dtype.precision, dtype.scale),
    "Duration": lambda dtype: (dtype.time_unit,),
    "Enum": lambda dtype: (dtype.categories.to_list(),),
    "Extension": lambda dtype: (dtype.ext_name(), dtype.ext_storage(), dtype.ext_metadata()),
    "List": lambda dtype: (dtype.inner,),
    "Map": lambda dtype: (dtype.key, dtype.value),
    "Struct": lambda dtype: ({field.name: field.dtype for field in dtype.fields},),
}


def _categorical(*pool: Any) -> Any:
    if not pool:
        return pl.Categorical()
    name, namespace, physical = pool
    return pl.Categorical(
        pl.Categories(expect(name, str), expect(namespace, str), checked(physical))
    )


def _extension(name: Any, storage: Any, metadata: Any) -> Any:
    return pl.Extension(expect(name, str), checked(storage), expect(metadata, str, type(None)))


_BUILDERS: dict[str, Any] = {
    "Array": lambda inner, size: pl.Array(checked(inner), expect(size, int)),
    "Categorical": _categorical,
    "Enum": lambda names: pl.Enum([expect(name, str) for name in expect(names, list)]),
    "Extension": _extension,
    "List": lambda inner: pl.List(checked(inner)),
    "Map": lambda key, value: pl.Map(checked(key), checked(value)),
    "Struct": lambda fields: pl.Struct({k: checked(v) for k, v in expect(fields, dict).items()}),
}


def _arguments(dtype: Any) -> tuple[Any, ...]:
    return _ARGUMENTS.get(type(dtype).__name__, lambda _: ())(dtype)


def _reduce(dtype: Any, saver: Saver) -> Any:
    name = type(dtype).__name__
    if _CLASSES.get(name) is not type(dtype):
        return NotImplemented
    return kinds.polars_dtype, (name, *_arguments(dtype))


def _build(loader: Loader, name: Any, *args: Any) -> Any:
    require(name in _CLASSES, f"this version of polars has no dtype {name}")
    if name not in _BUILDERS:
        args = tuple(expect(arg, int, str, type(None)) for arg in args)
    with refusals():
        return _BUILDERS.get(name, _CLASSES[name])(*args)


def _inner(dtype: Any) -> list[Any]:
    name = type(dtype).__name__
    if name == "Struct":
        return [field.dtype for field in dtype.fields]
    if name == "Map":
        return [dtype.key, dtype.value]
    return [dtype.inner] if name in ("Array", "List") else []


def _has_extension(dtype: Any) -> bool:
    return hasattr(dtype, "ext_storage") or any(map(_has_extension, _inner(dtype)))


def is_arrow(dtype: Any) -> bool:
    """Whether a dtype is known in full, and holds no Python objects."""
    return not isinstance(dtype, pl.Object | pl.Unknown) and all(map(is_arrow, _inner(dtype)))


def storable(dtype: Any) -> Any:
    """Return the dtype to store in place of one that has extensions, or parts that Arrow lacks."""
    name, inner = type(dtype).__name__, [storable(each) for each in _inner(dtype)]
    if name in ("Int128", "UInt128"):
        return pl.String()
    if hasattr(dtype, "ext_storage"):
        return storable(dtype.ext_storage())
    if name == "Struct":
        return pl.Struct({field.name: each for field, each in zip(dtype.fields, inner)})
    if name == "Array":
        return pl.Array(inner[0], dtype.size)
    return type(dtype)(*inner) if inner else dtype


def converted(series: pl.Series, dtype: Any) -> pl.Series:
    """Turn a series into its storable dtype, or back."""
    if series.dtype == dtype:
        return series
    return pl.select(_conversion(pl.lit(series), series.dtype, dtype)).to_series()


def _conversion(values: pl.Expr, source: Any, target: Any) -> pl.Expr:
    if hasattr(source, "ext_storage"):
        return _conversion(values.ext.storage(), source.ext_storage(), target)
    if hasattr(target, "ext_storage"):
        return _conversion(values, source, target.ext_storage()).ext.to(target)
    if _has_extension(source) or _has_extension(target):  # These cannot be cast.
        if isinstance(target, pl.List | pl.Array):
            items = _conversion(pl.element(), source.inner, target.inner)
            return (values.list if isinstance(target, pl.List) else values.arr).eval(items)
        if isinstance(target, pl.Struct):
            pairs = zip(source.fields, target.fields, strict=True)
            fields = [_conversion(pl.field(a.name), a.dtype, b.dtype) for a, b in pairs]
            return values.struct.with_fields(fields)
    return values.cast(target)


def _build_schema(loader: Loader, pairs: Any) -> Any:
    with refusals():
        return pl.Schema(
            [(expect(name, str), checked(dtype)) for name, dtype in expect(pairs, list)]
        )


def _reduce_schema(schema: Any, saver: Saver) -> Any:
    is_plain = type(schema) is pl.Schema
    return (kinds.polars_schema, (list(schema.items()),)) if is_plain else NotImplemented


REDUCERS = {pl.DataType: _reduce, pl.Schema: _reduce_schema}
RULES = {
    **kind_rules(polars_dtype=_build, polars_schema=_build_schema),
    **{
        f"polars.datatypes.classes.{name}": Rule(value=_CLASSES[name])
        if name in _CLASSES
        else Rule()
        for name in table.POLARS_DTYPES.split()
    },
}
