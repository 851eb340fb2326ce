"""Arrow's types, fields, schemas and scalars."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import pyarrow as pa

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, instance, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.codecs.frames import schemas


def _reduce_type(kind: pa.DataType, saver: Saver) -> Any:
    if isinstance(kind, pa.ExtensionType):
        if type(kind).__module__.startswith("pandas."):  # Its class has no public name.
            with suppress(TypeError, ValueError, NotImplementedError):
                if _pandas_type(dtype := kind.to_pandas_dtype()) == kind:
                    return kinds.arrow_pandas_type, (dtype,)
        parameters = kind.__arrow_ext_serialize__()
        return kinds.arrow_extension, (type(kind), kind.storage_type, parameters)
    data = schemas.encode(pa.schema([schemas.without_classes(pa.field("", kind))]))
    if not schemas.needs_class(kind):
        return kinds.arrow_type, (data,)
    if isinstance(kind, pa.BaseExtensionType):
        return NotImplemented
    return kinds.arrow_type, (data, schemas.children(kind))


def _pandas_type(dtype: Any) -> pa.DataType:
    import pandas as pd

    return pa.array(pd.array([], expect(dtype, pd.PeriodDtype, pd.IntervalDtype))).type


def _build_type(loader: Loader, data: Any, fields: Any = None) -> pa.DataType:
    (kind,) = schemas.decode(expect(data, bytes)).types
    return kind if fields is None else schemas.with_children(kind, _fields(fields))


def _build_extension(loader: Loader, cls: Any, storage: Any, parameters: Any) -> pa.DataType:
    require(isinstance(cls, type) and issubclass(cls, pa.ExtensionType), "not an extension type")
    return cls.__arrow_ext_deserialize__(instance(storage, pa.DataType), expect(parameters, bytes))


def _reduce_field(field: pa.Field, saver: Saver) -> Any:
    return kinds.arrow_field, (field.name, field.type, field.nullable, field.metadata)


def _build_field(loader: Loader, name: Any, kind: Any, nullable: Any, metadata: Any) -> pa.Field:
    metadata = expect(metadata, dict, type(None))
    return pa.field(expect(name, str), instance(kind, pa.DataType), bool(nullable), metadata)


def _fields(fields: Any) -> list[pa.Field]:
    return [expect(field, pa.Field) for field in expect(fields, list)]


def _build_schema(loader: Loader, fields: Any, metadata: Any) -> pa.Schema:
    return pa.schema(_fields(fields), expect(metadata, dict, type(None)))


def _reduce_scalar(value: pa.Scalar, saver: Saver) -> Any:
    if isinstance(value, pa.ExtensionScalar):  # Arrow cannot repeat these.
        inner = pa.nulls(1, value.type.storage_type)[0] if value.value is None else value.value
        array = pa.ExtensionArray.from_storage(value.type, pa.repeat(inner, 1))
        return kinds.arrow_scalar, (array,)
    return kinds.arrow_scalar, (pa.repeat(value, 1),)


REDUCERS = {
    pa.DataType: _reduce_type,
    pa.Field: _reduce_field,
    pa.Schema: lambda schema, saver: (kinds.arrow_schema, (list(schema), schema.metadata)),
    pa.Scalar: _reduce_scalar,
    pa.Buffer: lambda buffer, saver: (kinds.arrow_buffer, (buffer.to_pybytes(),)),
}
RULES = kind_rules(
    arrow_type=_build_type,
    arrow_extension=_build_extension,
    arrow_pandas_type=lambda loader, dtype: _pandas_type(dtype),
    arrow_field=_build_field,
    arrow_schema=_build_schema,
    arrow_scalar=lambda loader, array: instance(array, pa.Array)[0],
    arrow_buffer=lambda loader, data: pa.py_buffer(expect(data, bytes)),
)
