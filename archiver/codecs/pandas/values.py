"""The scalars, offsets and dtypes of pandas."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, instance, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.codecs.python import zones

_UNITS = ("s", "ms", "us", "ns")
_WESTERN_EASTER = 3
_OFFSETS: dict[str, Any] = {
    cls.__name__: cls
    for cls in vars(pd.offsets).values()
    if isinstance(cls, type) and issubclass(cls, pd.offsets.BaseOffset)
}
_MASKED = """Boolean Float32 Float64 Int8 Int16 Int32 Int64 UInt8 UInt16 UInt32 UInt64"""
MASKED_DTYPES = {name: getattr(pd, f"{name}Dtype") for name in _MASKED.split()}
NUMPY_DTYPE = type(pd.arrays.NumpyExtensionArray(np.empty(0)).dtype)


def _only(cls: type, reduce: Callable[[Any], Any]) -> Callable[[Any, Saver], Any]:
    """Return a reducer that leaves subclasses to pickle."""
    return lambda obj, saver: reduce(obj) if type(obj) is cls else NotImplemented


def _unit(unit: Any) -> Any:
    require(expect(unit, str) in _UNITS, "a time unit is unknown")
    return unit


def _reduce_timestamp(stamp: pd.Timestamp) -> Any:
    return kinds.pandas_timestamp, (int(stamp.asm8.view("i8")), stamp.unit, zones.whole(stamp.tz))


def _timestamp(loader: Loader, count: Any, unit: Any, zone: Any) -> pd.Timestamp:
    stamp = pd.Timestamp(np.datetime64(expect(count, int), _unit(unit)))
    if zone is None:
        return stamp
    return stamp.tz_localize(datetime.timezone.utc).tz_convert(instance(zone, datetime.tzinfo))


def _timedelta(loader: Loader, count: Any, unit: Any) -> pd.Timedelta:
    return pd.Timedelta(np.timedelta64(expect(count, int), _unit(unit)))


def _period(loader: Loader, ordinal: Any, offset: Any) -> pd.Period:
    return pd.Period(ordinal=expect(ordinal, int), freq=instance(offset, pd.offsets.BaseOffset))


def _reduce_offset(offset: Any, saver: Saver) -> Any:
    name = type(offset).__name__
    if _OFFSETS.get(name) is not type(offset):
        return NotImplemented
    options = dict(offset.kwds)
    if (calendar := options.get("calendar")) is not None:
        options["calendar"] = calendar.weekmask.tolist(), calendar.holidays.view("i8").tolist()
    if name == "Easter" and options.get("method") == _WESTERN_EASTER:
        del options["method"]  # Older pandas has only this method, and no such option.
    return kinds.pandas_offset, (name, offset.n, offset.normalize, options)


def _offset(loader: Loader, name: Any, count: Any, normalize: Any, options: Any) -> Any:
    require(name in _OFFSETS, f"this version of pandas has no offset {name}")
    options = dict(expect(options, dict))
    require(
        not any(type(value) is range for value in options.values()),
        "an offset has an invalid option",
    )
    if options.get("calendar") is not None:
        weekmask, days = (expect(part, list) for part in options["calendar"])
        holidays = np.array([expect(day, int) for day in days], "M8[D]")
        options["calendar"] = np.busdaycalendar([bool(day) for day in weekmask], holidays)
    return _OFFSETS[name](expect(count, int), bool(normalize), **options)


def any_dtype(dtype: Any) -> Any:
    """Refuse text, from which pandas would parse a dtype by rules that any library can extend."""
    require(isinstance(dtype, np.dtype | pd.api.extensions.ExtensionDtype), "not a dtype")
    return dtype


def _string_dtype(storage: Any, missing_is_nan: Any) -> pd.StringDtype:
    require(storage in ("python", "pyarrow"), "a string storage is unknown")
    if not missing_is_nan:
        return pd.StringDtype(storage)
    try:
        return pd.StringDtype(storage, na_value=np.nan)
    except TypeError:
        return pd.StringDtype("pyarrow_numpy")  # What pandas 2.2 calls the dtype "str".


def _categorical_dtype(categories: Any, ordered: Any) -> pd.CategoricalDtype:
    categories = None if categories is None else instance(categories, pd.Index)
    return pd.CategoricalDtype(categories, ordered)


def _interval_dtype(subtype: Any, closed: Any) -> pd.IntervalDtype:
    return pd.IntervalDtype(None if subtype is None else any_dtype(subtype), closed)


_DTYPE_ARGUMENTS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    **{cls: lambda _, name=name: (name,) for name, cls in MASKED_DTYPES.items()},
    NUMPY_DTYPE: lambda dtype: ("numpy", dtype.numpy_dtype),
    pd.ArrowDtype: lambda dtype: ("arrow", dtype.pyarrow_dtype),
    pd.CategoricalDtype: lambda dtype: ("category", dtype.categories, dtype.ordered),
    pd.DatetimeTZDtype: lambda dtype: ("datetime", dtype.unit, dtype.tz),
    pd.IntervalDtype: lambda dtype: ("interval", dtype.subtype, dtype.closed),
    pd.PeriodDtype: lambda dtype: ("period", dtype.freq),
    pd.SparseDtype: lambda dtype: ("sparse", dtype.subtype, dtype.fill_value),
    pd.StringDtype: lambda dtype: (
        "string",
        dtype.storage.removesuffix("_numpy"),
        dtype.na_value is not pd.NA,
    ),
}
_DTYPE_BUILDERS: dict[str, Callable[..., Any]] = {
    **MASKED_DTYPES,
    "numpy": lambda dtype: NUMPY_DTYPE(instance(dtype, np.dtype)),
    "arrow": lambda kind: pd.ArrowDtype(instance(kind, pa.DataType)),
    "category": _categorical_dtype,
    "datetime": lambda unit, tz: pd.DatetimeTZDtype(_unit(unit), instance(tz, datetime.tzinfo)),
    "interval": _interval_dtype,
    "period": lambda offset: pd.PeriodDtype(instance(offset, pd.offsets.BaseOffset)),
    "sparse": lambda subtype, fill: pd.SparseDtype(instance(subtype, np.dtype), fill),
    "string": _string_dtype,
}


def _reduce_dtype(dtype: Any, saver: Saver) -> Any:
    arguments = _DTYPE_ARGUMENTS.get(type(dtype))
    return (kinds.pandas_dtype, arguments(dtype)) if arguments else NotImplemented


_SCALARS: dict[type, Callable[[Any], Any]] = {
    type(pd.NA): lambda _: (kinds.pandas_na, ()),
    type(pd.NaT): lambda _: (kinds.pandas_nat, ()),
    pd.Timestamp: _reduce_timestamp,
    pd.Timedelta: lambda span: (kinds.pandas_timedelta, (int(span.asm8.view("i8")), span.unit)),
    pd.Period: lambda period: (kinds.pandas_period, (period.ordinal, period.freq)),
    pd.Interval: lambda span: (kinds.pandas_interval, (span.left, span.right, span.closed)),
}
REDUCERS = {
    **{cls: _only(cls, reduce) for cls, reduce in _SCALARS.items()},
    pd.offsets.BaseOffset: _reduce_offset,
    pd.api.extensions.ExtensionDtype: _reduce_dtype,
}
RULES = kind_rules(
    pandas_na=lambda loader: pd.NA,
    pandas_nat=lambda loader: pd.NaT,
    pandas_timestamp=_timestamp,
    pandas_timedelta=_timedelta,
    pandas_period=_period,
    pandas_interval=lambda loader, left, right, closed: pd.Interval(left, right, closed),
    pandas_offset=_offset,
    pandas_dtype=lambda loader, name, *args: _DTYPE_BUILDERS[name](*args),
)
