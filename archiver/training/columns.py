"""Reorder columns of any Arrow type, though Arrow's `take` lacks some."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from archiver.codecs.frames import encoding, layouts, schemas
from archiver.errors import UsageError, printable, shown


def movable_type(kind: pa.DataType) -> pa.DataType:
    """Return a type with the same values that `take` accepts, and that has no dictionary."""

    def plain(field: pa.Field) -> pa.Field:
        while isinstance(field.type, pa.DictionaryType | pa.RunEndEncodedType):
            field = field.with_type(field.type.value_type)
        if field.type.id in layouts.UNVIEWED:
            return field.with_type(layouts.UNVIEWED[field.type.id])
        return field

    return schemas.map_fields(pa.field("", kind), plain).type


def movable(array: pa.Array) -> pa.Array:
    kind = movable_type(array.type)
    if isinstance(array.type, pa.RunEndEncodedType):
        array = pc.run_end_decode(array)
    if isinstance(array.type, pa.DictionaryType):
        return movable(array.dictionary).take(array.indices)
    return array if array.type == kind else array.cast(kind)


def restored(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Undo `movable`."""
    if isinstance(kind, pa.RunEndEncodedType):
        return pc.run_end_encode(restored(array, kind.value_type), run_end_type=kind.run_end_type)
    return array if array.type == kind else array.cast(kind)


def take(array: pa.Array, rows: pa.Array) -> pa.Array:
    try:
        return array.take(rows)
    except pa.ArrowNotImplementedError:
        return restored(movable(array).take(rows), array.type)


def check_movable(field: pa.Field, where: str) -> None:
    try:
        nothing = pa.nulls(0, field.type)
        restored(movable(nothing).take(np.empty(0, np.int64)), field.type)
    except pa.ArrowException as error:
        raise UsageError(
            f"{where}: Arrow cannot reorder the column {shown(field.name)}, of the type "
            f"{printable(field.type)}. Cast it to a simpler type."
        ) from error


class Categories:
    """Stands numbers in for a dictionary column, so that its values are held once, and in order."""

    def __init__(self, kind: pa.DictionaryType) -> None:
        self._kind = kind
        self._dictionaries: list[pa.Array] = []
        self._base = 0
        self._renumbered: Any = None

    def encode(self, array: pa.Array) -> pa.Array:
        """Return places in all the dictionaries so far, end to end."""
        last = self._dictionaries[-1] if self._dictionaries else None
        if last is None or not encoding.same_dictionary(last, array.dictionary):
            self._base += 0 if last is None else len(last)
            self._dictionaries.append(array.dictionary)
        return pc.add(array.indices.cast(pa.int64()), self._base)

    def finish(self) -> pa.DataType:
        """Merge the dictionaries, and return the column's type: wider, if they overflow it."""
        if len(self._dictionaries) > 1:
            merged = pc.dictionary_encode(pa.concat_arrays(self._dictionaries))
            self._dictionaries, self._renumbered = [merged.dictionary], merged.indices
            if len(merged.dictionary) > np.iinfo(self._kind.index_type.to_pandas_dtype()).max + 1:
                self._kind = pa.dictionary(pa.int32(), self._kind.value_type, self._kind.ordered)
        return self._kind

    def decode(self, places: pa.Array) -> pa.Array:
        codes = places if self._renumbered is None else self._renumbered.take(places)
        return pa.DictionaryArray.from_arrays(
            codes.cast(self._kind.index_type), self._dictionaries[0], ordered=self._kind.ordered
        )
