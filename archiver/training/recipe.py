"""`Recipe`: which columns a reader wants, and how their rows are put together as a `Batch`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from archiver.codecs.frames import layouts
from archiver.codecs.frames.writing import column_name
from archiver.errors import UsageError, printable, shown
from archiver.training import columns, lists
from archiver.training.batch import Batch
from archiver.training.data import DenseData, SequenceDenseData, SequenceSparseData, SparseData
from archiver.training.features import Feature, parse_scalars
from archiver.training.keyed import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from archiver.training.parsing import Nested, ones
from archiver.training.reserves import Reserves

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")


class Parsed(NamedTuple):
    """The rows of one partition that a worker is to yield, in that order."""

    length: int
    features: list[Nested]
    labels: dict[str, Any]
    sample_weights: dict[str, Any]
    reserves: pa.RecordBatch | None


Piece = tuple[Parsed, int, int]
"""A range of parsed rows. A batch has several where it runs on into another partition."""


class Recipe:
    """Make it, `bind` it to every table, and then `parse` and `collate`."""

    def __init__(self, features: Any, labels: Any, sample_weights: Any, reserves: Any) -> None:
        self._labels, self._weights, self._reserves = map(
            _names, (labels, sample_weights, reserves)
        )
        self.wants_all = features is None
        """Whether the next table's other columns are to be the features."""
        settings = features if isinstance(features, Mapping) else dict.fromkeys(_names(features))
        self._features = [Feature(column_name(name), each) for name, each in settings.items()]
        self._label_dtypes: dict[str, Any] = {}
        self._reserve_schema: pa.Schema | None = None

    @property
    def columns(self) -> list[str]:
        features = (feature.column for feature in self._features)
        return list(dict.fromkeys([*features, *self._labels, *self._weights, *self._reserves]))

    @property
    def lacking_widths(self) -> list[Feature]:
        return [feature for feature in self._features if feature.lacks_width]

    def add_other_columns(self, names: Iterable[str]) -> None:
        """Leave out the row numbers that a pandas frame keeps once it is filtered or sampled."""
        taken = set(self.columns)
        others = (n for n in names if n not in taken and not _UNNAMED_INDEX.fullmatch(n))
        self._features = [Feature(name, None) for name in others]
        self.wants_all = False

    def bind(self, schema: pa.Schema, where: str) -> None:
        """Check a table's schema, which has just the wanted columns."""
        if not len(schema):
            raise UsageError(f"{where}: there are no columns to read. Name some in features=.")
        for name in self.columns:
            if schema.get_field_index(name) < 0:
                raise UsageError(f"{where} has several columns named {shown(name)}. Rename them.")
        for feature in self._features:
            feature.bind(schema.field(feature.column).type, where)
        for name in self._weights:
            parse_scalars(pa.nulls(0, schema.field(name).type), "sample_weights", name, where)
        for name in self._labels:
            values = parse_scalars(pa.nulls(0, schema.field(name).type), "labels", name, where)
            is_float = values.dtype.kind == "f" or self._label_dtypes.get(name) is np.float32
            self._label_dtypes[name] = np.float32 if is_float else np.int64
        if self._reserves:
            self._bind_reserves(pa.schema(map(schema.field, self._reserves)), where)

    def _bind_reserves(self, schema: pa.Schema, where: str) -> None:
        known = self._reserve_schema
        try:
            is_same = known is None or known == schema
            both = [known, schema]
            self._reserve_schema = (
                schema if is_same else pa.unify_schemas(both, promote_options="permissive")
            )
        except pa.ArrowException as error:
            raise UsageError(
                f"{where}: a reserved column has a different type than in the earlier tables "
                f"({printable(error)}). Read the tables separately, or remove it from reserves=."
            ) from None

    def parse(self, rows: pa.RecordBatch, where: str) -> Parsed:
        def scalars(role: str, names: list[str]) -> dict[str, Any]:
            return {name: parse_scalars(rows.column(name), role, name, where) for name in names}

        reserves = None
        if (schema := self._reserve_schema) is not None:
            arrays = [_as_reserved(rows.column(field.name), field, where) for field in schema]
            reserves = pa.RecordBatch.from_arrays(arrays, schema=schema)
        return Parsed(
            len(rows),
            [feature.parse(rows.column(feature.column), where) for feature in self._features],
            scalars("labels", self._labels),
            scalars("sample_weights", self._weights),
            reserves,
        )

    def collate(self, pieces: Sequence[Piece]) -> Batch:
        """Copy rows into tensors of their own, each value once."""
        batch = Batch(reserves=Reserves(self._reserved(pieces)))
        dense: dict[str, list[list[DenseData]]] = {}
        sparse: dict[str, list[list[SparseData]]] = {}
        bags: dict[str, list[list[SparseData]]] = {}
        for number, feature in enumerate(self._features):
            parts = [feature.cut(rows.features[number], a, b) for rows, a, b in pieces]
            if feature.kind is SequenceDenseData:
                batch.sequence_dense_features[feature.name] = _sequence(parts)
            elif feature.kind is SequenceSparseData:
                sparse.setdefault(feature.group, []).append([*map(_ids_by_row, parts)])
                sizes = [SparseData(p.name, p.key_lengths, p.seq_lengths) for p in parts]
                bags.setdefault(feature.group, []).append(sizes)
            else:
                groups: Any = dense if feature.kind is DenseData else sparse
                groups.setdefault(feature.group, []).append(parts)
        batch.dense_features = {group: _keyed(each) for group, each in dense.items()}
        batch.sparse_features = {group: _jagged(each, np.int64) for group, each in sparse.items()}
        batch.sequence_mulval_lengths = {g: _jagged(each, np.int32) for g, each in bags.items()}
        for name, dtype in self._label_dtypes.items():
            batch.labels[name] = _joined([rows.labels[name][a:b] for rows, a, b in pieces], dtype)
        for name in self._weights:
            weights = [rows.sample_weights[name][a:b] for rows, a, b in pieces]
            batch.sample_weights[name] = _joined(weights, np.float32)
        return batch

    def _reserved(self, pieces: Sequence[Piece]) -> pa.RecordBatch | None:
        parts = [rows.reserves[a:b] for rows, a, b in pieces if rows.reserves is not None]
        if not parts:
            return None
        # A copy, so that a caller who keeps the reserves does not keep the whole partition.
        arrays = [_copied(list(each)) for each in zip(*(part.columns for part in parts))]
        fields = [field.with_type(array.type) for field, array in zip(parts[0].schema, arrays)]
        return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def _as_reserved(array: pa.Array, field: pa.Field, where: str) -> pa.Array:
    try:
        return array if array.type == field.type else array.cast(field.type)
    except pa.ArrowException as error:
        raise UsageError(
            f"{where}: the reserved column {shown(field.name)} cannot be cast to its type in the "
            f"other tables ({printable(error)}). Read the tables separately, or remove it from "
            "reserves=."
        ) from None


def _copied(arrays: list[pa.Array]) -> pa.Array:
    kind = arrays[0].type
    if kind.id in layouts.UNVIEWED:  # Joined views would still hold all of the partition's text.
        return columns.restored(pa.concat_arrays([*map(columns.movable, arrays)]), kind)
    try:
        return pa.concat_arrays(arrays)
    except pa.ArrowInvalid:  # Two partitions' dictionaries may be too long, or hold a null.
        if not isinstance(kind, pa.DictionaryType):
            raise
        wider = pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
        recoded = (
            columns.movable(array).dictionary_encode() if array.dictionary.null_count else array
            for array in arrays
        )
        return pa.concat_arrays([array.cast(wider) for array in recoded])


def _names(given: Any) -> list[str]:
    if given is None:
        return []
    is_one = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    return list(dict.fromkeys(map(column_name, [given] if is_one else given)))


def _joined(arrays: list[Any], dtype: Any) -> torch.Tensor:
    return torch.from_numpy(_concatenated(arrays, dtype))


def _concatenated(arrays: list[Any], dtype: Any) -> Any:
    """NumPy gives up the interpreter for each array, and then waits for the reading threads."""
    if all(array.dtype == dtype and array.flags.c_contiguous for array in arrays):
        return np.frombuffer(bytearray().join(arrays), dtype).reshape(-1, *arrays[0].shape[1:])
    return np.concatenate(arrays, dtype=dtype, casting="unsafe")


def _keyed(features: list[list[DenseData]]) -> KeyedTensor:
    widths = [parts[0].values.shape[1] for parts in features]
    values = np.empty((sum(len(part.values) for part in features[0]), sum(widths)), np.float32)
    row = 0
    for parts in zip(*features):
        end = row + len(parts[0].values)
        _interleave([part.values for part in parts], values[row:end])
        row = end
    return KeyedTensor([parts[0].name for parts in features], widths, torch.from_numpy(values))


def _interleave(matrices: list[Any], out: Any) -> None:
    """Put matrices side by side. Neighbours of one width move together, each row as one item."""
    start = 0
    for width, run in groupby(matrices, lambda matrix: matrix.shape[1]):
        stacked = _concatenated(list(run), out.dtype).view(item := f"V{width * out.itemsize}")
        stacked = stacked.reshape(-1, len(out))
        stop = start + width * len(stacked)
        out[:, start:stop].view(item)[...], start = stacked.T, stop


def _jagged(features: list[list[SparseData]], dtype: Any) -> KeyedJaggedTensor:
    flat = [part for parts in features for part in parts]
    weights = None
    if any(part.weights is not None for part in flat):
        each = [ones(len(p.values), np.float32) if p.weights is None else p.weights for p in flat]
        weights = _joined(each, np.float32)
    return KeyedJaggedTensor(
        [parts[0].name for parts in features],
        [sum(len(part.values) for part in parts) for parts in features],
        _joined([part.values for part in flat], dtype),
        _joined([part.lengths for part in flat], np.int32),
        weights,
    )


def _ids_by_row(data: SequenceSparseData) -> SparseData:
    ends = lists.offsets_of(data.key_lengths)[lists.offsets_of(data.seq_lengths)]
    return SparseData(data.name, data.values, np.diff(ends))


def _sequence(parts: list[SequenceDenseData]) -> JaggedTensor:
    # A partition with no vector at all may have been parsed before their width was known.
    vectors = [part.values for part in parts if len(part.values)] or [parts[-1].values]
    lengths = _joined([part.seq_lengths for part in parts], np.int32)
    return JaggedTensor(_joined(vectors, np.float32), lengths)
