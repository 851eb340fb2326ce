"""Arrow schemas as bytes, and walks over nested types.

Invariant: decoding a schema runs no extension type's Python code. Arrow would call whichever class
is registered under a name, and some libraries register classes that unpickle their parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import pyarrow as pa

EXTENSION_KEY = b"ARROW:extension:name"
_INERT_KEY = b"ARROW:extension:nam\x01"
_KEY_LENGTH = len(EXTENSION_KEY).to_bytes(4, "little")  # Flatbuffers put it before each string.
_BUILT_IN = {
    b"arrow.bool8",
    b"arrow.fixed_shape_tensor",
    b"arrow.json",
    b"arrow.opaque",
    b"arrow.uuid",
    b"arrow.variable_shape_tensor",
}
_LISTS = {
    pa.ListType: pa.list_,
    pa.LargeListType: pa.large_list,
    pa.ListViewType: pa.list_view,
    pa.LargeListViewType: pa.large_list_view,
}


def children(kind: pa.DataType) -> list[pa.Field]:
    """Return the fields inside a type. A dictionary's values count as one."""
    if isinstance(kind, pa.DictionaryType):
        return [pa.field("values", kind.value_type)]
    return [kind.field(number) for number in range(kind.num_fields)]


def with_children(kind: pa.DataType, fields: Sequence[pa.Field]) -> pa.DataType:
    if isinstance(kind, pa.StructType):
        return pa.struct(fields)
    if isinstance(kind, pa.UnionType):
        return pa.union(fields, kind.mode, kind.type_codes)
    if isinstance(kind, pa.RunEndEncodedType):
        return pa.run_end_encoded(kind.run_end_type, fields[1].type)
    (field,) = fields
    if isinstance(kind, pa.DictionaryType):
        return pa.dictionary(kind.index_type, field.type, kind.ordered)
    if isinstance(kind, pa.MapType):
        return pa.map_(*field.type, keys_sorted=kind.keys_sorted)
    if isinstance(kind, pa.FixedSizeListType):
        return pa.list_(field, kind.list_size)
    return _LISTS[type(kind)](field)


def walk(kind: pa.DataType) -> Iterator[pa.DataType]:
    """Yield a type and all that are nested in it."""
    yield kind
    if isinstance(kind, pa.BaseExtensionType):
        yield from walk(kind.storage_type)
    elif kind.num_fields or isinstance(kind, pa.DictionaryType):
        for field in children(kind):
            yield from walk(field.type)


def map_fields(field: pa.Field, change: Callable[[pa.Field], pa.Field]) -> pa.Field:
    """Change a field, and then the fields inside the result."""
    field = change(field)
    before = children(field.type)
    after = [map_fields(child, change) for child in before]
    if all(a is b for a, b in zip(before, after)):
        return field
    return field.with_type(with_children(field.type, after))


def needs_class(kind: pa.DataType) -> bool:
    """Whether a type holds an extension type that is defined in Python."""
    return any(isinstance(each, pa.ExtensionType) for each in walk(kind))


def without_classes(field: pa.Field) -> pa.Field:
    """Put its storage type in place of each extension type that is defined in Python."""

    def unwrap(field: pa.Field) -> pa.Field:
        while isinstance(field.type, pa.BaseExtensionType) and needs_class(field.type):
            field = field.with_type(field.type.storage_type)
        return field

    return map_fields(field, unwrap)


def encode(schema: pa.Schema) -> bytes:
    return schema.serialize().to_pybytes()


def decode(data: bytes) -> pa.Schema:
    """Parse a schema, or raise ValueError. An unknown extension stays in its field's metadata."""
    inert = data.replace(_KEY_LENGTH + EXTENSION_KEY, _KEY_LENGTH + _INERT_KEY)
    schema = _parse(inert)
    if inert == data:
        return schema
    return pa.schema([map_fields(field, _revive) for field in schema], schema.metadata)


def _parse(data: bytes) -> pa.Schema:
    try:
        schema = pa.ipc.read_schema(pa.py_buffer(data))
        _check_text(schema)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"bad Arrow schema ({error})") from error
    return schema


def _check_text(schema: pa.Schema) -> None:
    """Raise ValueError unless all names and time zones are UTF-8. Arrow checks them on use."""
    if "\ufffd" in schema.to_string(show_field_metadata=False, show_schema_metadata=False):
        for kind in walk(pa.struct(schema)):
            _ = getattr(kind, "tz", None), [field.name for field in children(kind)]


def _is_built_in(field: pa.Field) -> bool:
    """Whether a field of an inert schema names no extension type but Arrow's own."""
    metadata = field.metadata or {}
    if _INERT_KEY in metadata:
        # Python's view of the metadata would hide a second entry with the same key.
        entries = encode(pa.schema([field.with_type(pa.null())])).count(_KEY_LENGTH + _INERT_KEY)
        if entries > 1 or metadata[_INERT_KEY] not in _BUILT_IN:
            return False
    return all(map(_is_built_in, children(field.type)))


def _revive(field: pa.Field) -> pa.Field:
    if _INERT_KEY not in (field.metadata or {}):
        return field
    if _is_built_in(field):
        data = encode(pa.schema([field]))
        field = _parse(data.replace(_KEY_LENGTH + _INERT_KEY, _KEY_LENGTH + EXTENSION_KEY)).field(0)
        return field if field.metadata else field.remove_metadata()
    entries = field.metadata.items()
    return field.with_metadata({EXTENSION_KEY if k == _INERT_KEY else k: v for k, v in entries})
