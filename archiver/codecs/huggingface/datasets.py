"""The codec for `Dataset`, `DatasetDict` and `Column`. It saves rows, not the cache's paths."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

import datasets
import pyarrow as pa
from datasets.fingerprint import validate_fingerprint
from datasets.info import PostProcessedInfo
from datasets.table import InMemoryTable

from archiver import kinds
from archiver.checks import require
from archiver.codecs.arrow import streams, tables
from archiver.codecs.core import handles
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import (
    Rule,
    expect,
    instance,
    kind_rules,
    pickles_like,
    set_attributes,
)
from archiver.codecs.core.saver import Saver
from archiver.codecs.frames import schemas
from archiver.codecs.huggingface import features as feature_rules
from archiver.codecs.huggingface import rows
from archiver.errors import UntrustedError

_FORMAT = ("_format_type", "_format_kwargs", "_format_columns", "_output_all_columns")
_IN_ARGUMENTS = ("_data", "_indices", "_info", "_split", "_fingerprint", *_FORMAT)


def _info_fields(info: Any) -> dict[str, Any]:
    """Return a `DatasetInfo` without its features, as the plain values that it can be made from."""
    fields = {}
    for name in (field.name for field in dataclasses.fields(info) if field.name != "features"):
        value = getattr(info, name)
        if isinstance(value, datasets.SplitDict):
            value = [vars(split) for split in value.to_split_dict()]
        elif dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        fields[name] = value
    return fields


def _build_info(fields: Any, features: Any) -> Any:
    fields = expect(fields, dict) | {"features": features}
    if (processed := fields.get("post_processed")) is not None:
        if (inner := expect(processed, dict).get("features")) is not None:
            feature_rules.checked(expect(inner, datasets.Features))
        fields["post_processed"] = PostProcessedInfo(**processed)
    if fields.get("splits") is not None:
        known = {field.name for field in dataclasses.fields(datasets.SplitInfo)}
        splits = [expect(split, dict).items() for split in expect(fields["splits"], list)]
        fields["splits"] = [{k: v for k, v in split if k in known} for split in splits]
    return datasets.DatasetInfo.from_dict(fields)


def _reduce_dataset(dataset: Any, saver: Saver) -> Any:
    if not pickles_like(type(dataset), datasets.Dataset):
        remedy = "Dump a plain `datasets.Dataset`."
        return handles.keep_reference(dataset, saver, handles.OWN_WAY, remedy)
    table, features = dataset.data.table, dataset.features
    if list(features) != table.column_names or features.arrow_schema.types != table.schema.types:
        raise ValueError("its features do not match its table. Change them with `cast`")
    indices = dataset._indices.column(0) if features and dataset._indices is not None else None
    batches = partial(rows.batches, table, indices, features, saver.url)
    # A load takes the extension types from the features, so they need no trust.
    schema = table.schema.with_metadata(features.arrow_schema.metadata)
    _, (number, *_) = streams.save_stream(dataset, schema, batches, saver, name="datasets.Dataset")
    shown = tuple(getattr(dataset, name) for name in _FORMAT)
    args = number, features, _info_fields(dataset.info), dataset.split, dataset._fingerprint, shown
    subclass = () if type(dataset) is datasets.Dataset else (type(dataset),)
    state = {name: value for name, value in vars(dataset).items() if name not in _IN_ARGUMENTS}
    if not state.get("_indexes"):
        state.pop("_indexes", None)
    return kinds.datasets_dataset, (*args, *subclass), state or None


def _build_dataset(
    loader: Loader,
    number: Any,
    features: Any,
    info: Any,
    split: Any,
    fingerprint: Any,
    shown: Any,
    cls: Any = None,
) -> Any:
    instance(features, datasets.Features)
    schema = (feature_rules.checked(features) if loader.restricted else features).arrow_schema
    classes = {n: kind for n, kind in enumerate(schema.types) if schemas.needs_class(kind)}
    table = tables.build_table(loader, number, classes)
    require(table.schema.types == schema.types, "a column does not have its type")
    # The library would parse the stored schema's metadata, so it gets that of the checked features.
    table = pa.Table.from_arrays(table.columns, schema=schema)
    for name, feature in features.items() if loader.restricted else ():
        if any(rows.names_a_file(chunk, feature) for chunk in table[name].chunks):
            raise UntrustedError(
                f"{loader.url}: a dataset names a file or a URL whose bytes are not in the "
                "archive, so reading its rows would open that path. If you trust the writer, pass "
                "trusted=True."
            )
    validate_fingerprint(expect(fingerprint, str))
    info = _build_info(info, features)
    dataset = datasets.Dataset(InMemoryTable(table), info, split, fingerprint=fingerprint)
    _set_format(loader, dataset, *expect(shown, tuple))
    if cls is not None:
        require(isinstance(cls, type) and issubclass(cls, datasets.Dataset), "not a subclass")
        dataset.__class__ = cls
    return dataset


def _set_format(
    loader: Loader, dataset: Any, kind: Any, options: Any, columns: Any, with_others: Any
) -> None:
    """`set_format` would import the format's library, and change the fingerprint."""
    transform = expect(options, dict).get("transform")
    require(not (loader.restricted and isinstance(transform, type)), "a transform is a class")
    dataset._format_type, dataset._format_kwargs = expect(kind, str, type(None)), options
    dataset._format_columns, dataset._output_all_columns = columns, with_others


def _set_state(loader: Loader, dataset: Any, state: Any) -> Any:
    require(expect(state, dict).keys().isdisjoint(_IN_ARGUMENTS), "a dataset is filled twice")
    return set_attributes(loader, dataset, state)


def _reduce_column(column: Any, saver: Saver) -> Any:
    """A column refers to its whole dataset, whose other columns must stay out of the archive."""
    names, source = list[str](), column
    while isinstance(source, datasets.Column):
        names.insert(0, source.column_name)
        source = source.source
    if source._format_type != "custom":  # A transform may read any column.
        source = source.select_columns(names[0])
        if len(names) > 1:
            source = _with_only(source, names)
    return kinds.datasets_column, (source, names)


def _with_only(dataset: Any, names: list[str]) -> Any:
    """Drop from a dataset of one column all fields but the one that the names lead to."""
    column, feature = dataset.data.column(0), dataset.features[names[0]]

    def narrowed(array: pa.Array, path: list[str]) -> pa.Array:
        if not path:
            return array
        inner = narrowed(array.field(path[0]), path[1:])
        return pa.StructArray.from_arrays([inner], path[:1], mask=array.is_null())

    for name in names[1:]:
        feature = feature[name]
    for name in reversed(names):
        feature = {name: feature}
    dataset.info.features = features = datasets.Features(feature)
    chunks = [narrowed(chunk, names[1:]) for chunk in column.chunks]
    schema = features.arrow_schema
    table = pa.table([pa.chunked_array(chunks, schema.types[0])], schema=schema)
    dataset._data = InMemoryTable(table)
    return dataset


def _build_column(loader: Loader, source: Any, names: Any) -> Any:
    instance(source, datasets.Dataset)
    for name in expect(names, list):
        source = datasets.Column(source, expect(name, str))
    return source


REDUCERS: dict[type, Any] = {datasets.Dataset: _reduce_dataset}
if hasattr(datasets, "Column"):
    REDUCERS[datasets.Column] = _reduce_column
RULES = {
    **kind_rules(datasets_column=_build_column),
    f"{kinds.PREFIX}datasets_dataset": Rule(_build_dataset, set_state=_set_state),
    "datasets.dataset_dict.DatasetDict": Rule(
        lambda loader: datasets.DatasetDict(),
        datasets.DatasetDict,
        set_state=set_attributes,
        pairs=True,
    ),
}
