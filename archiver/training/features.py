"""`Feature`: what one column means to a model, and how its rows become that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from archiver.codecs.frames import layouts, schemas
from archiver.codecs.frames.writing import column_name
from archiver.errors import UsageError, printable, shown
from archiver.training import lists, parsing
from archiver.training.data import (
    KINDS,
    DenseData,
    SequenceDenseData,
    SequenceSparseData,
    SparseData,
)
from archiver.training.parsing import Nested

BASE_GROUP = "__BASE__"
_SETTINGS = ("column", "kind", "group", "delimiter", "default")


class Feature:
    """Make it from the caller's settings, `bind` it to every table, and then `parse` columns."""

    def __init__(self, name: str, settings: Any) -> None:
        self.name = name
        settings = {} if settings is None else settings
        if not isinstance(settings, Mapping) or not set(settings) <= set(_SETTINGS):
            raise self._wrong(f"{shown(settings)} is not a dict with keys from {_SETTINGS}")
        given = {key: value for key, value in settings.items() if value is not None}
        self.column = column_name(given.get("column", name))
        self.group = given.get("group", BASE_GROUP)
        if not isinstance(self.group, str):
            raise self._wrong(f"its group {shown(self.group)} is not text")
        kind = given.get("kind")
        self.kind: Any = KINDS.get(kind, kind) if isinstance(kind, str) else kind
        if self.kind not in (None, *KINDS.values()):
            raise self._wrong(f"its kind {shown(kind)} is not one of {', '.join(KINDS)}")
        self._is_inferred = kind is None
        delimiter = given.get("delimiter", ())
        self._delimiters = list(delimiter) if isinstance(delimiter, tuple | list) else [delimiter]
        if not all(isinstance(each, str) and each for each in self._delimiters):
            raise self._wrong(f"its delimiter {shown(delimiter)} is not text, or a pair of texts")
        self._default = given.get("default")
        self._filler: Nested | None = None
        self._width: int | None = None
        """Of a dense kind's vectors, once a type, the default or a row has told it."""
        self._has_vectors = False

    def bind(self, kind: pa.DataType, where: str) -> None:
        """Check that a table's column can be this feature."""
        nothing = pa.nulls(0, kind)
        with self._failures(where):
            if self._is_inferred:
                found = self._infer(nothing)
                if self.kind not in (None, found):
                    raise ValueError(f"its type {printable(kind)} differs from the first table's")
                self.kind = found
            self._has_vectors = self._is_dense and self._fills_depth(nothing)
            if self._has_vectors and (width := _fixed_width(kind)):
                self._set_width(width)
            self._nested(nothing)
        if self._default is not None and self._filler is None:
            try:
                self._filler = self._parse_default()
            except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
                cause = f"its default {shown(self._default)} does not fit: {printable(error)}"
                raise self._wrong(cause) from None

    @property
    def lacks_width(self) -> bool:
        """Whether only the rows of the table that was bound last can tell its vectors' width."""
        return self._has_vectors and self._width is None

    def measure(self, array: pa.Array, where: str) -> None:
        with self._failures(where):
            self._learn_width(self._nested(array))

    def parse(self, array: pa.Array, where: str) -> Nested:
        with self._failures(where):
            array = lists.plain(array)
            nested = self._nested(array)
            if array.null_count and self._filler is not None:
                rows = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
                nested = parsing.filled(nested, rows, self._wide_filler())
            return self._as_vectors(nested) if self._is_dense else nested

    def cut(self, nested: Nested, start: int, stop: int) -> Any:
        """Return some of the rows that `parse` gave, as views where that is possible."""
        if self.kind is DenseData:
            return DenseData(self.name, nested.values[start:stop])
        lengths = []
        for offsets in nested.levels:
            if offsets is None:
                lengths.append(parsing.ones(stop - start, np.int32))
            else:
                lengths.append(offsets[start + 1 : stop + 1] - offsets[start:stop])
                start, stop = offsets[start], offsets[stop]
        data = self.kind(self.name, nested.values[start:stop], *reversed(lengths))
        if nested.weights is not None:
            data.weights = nested.weights[start:stop]
        return data

    @property
    def _is_dense(self) -> bool:
        return self.kind in (DenseData, SequenceDenseData)

    @property
    def _depth(self) -> int:
        return 1 if self.kind in (DenseData, SparseData) else 2

    def _fills_depth(self, array: pa.Array) -> bool:
        return len(parsing.unnest(array, self._delimiters).levels) == self._depth

    def _infer(self, nothing: pa.Array) -> type:
        levels, items, weights = parsing.unnest(nothing, self._delimiters)
        if weights is not None:
            return SparseData
        if self._delimiters:
            return SequenceSparseData
        if lists.is_text(items.type):
            raise ValueError("it is text, which needs a kind or a delimiter")
        if pa.types.is_integer(items.type):
            return SparseData if len(levels) < 2 else SequenceSparseData
        is_vector = len(levels) == 1 and _fixed_width(nothing.type)
        return DenseData if not levels or is_vector else SequenceDenseData

    def _nested(self, array: pa.Array, delimiters: list[str] | None = None) -> Nested:
        """Return numbers in as many levels as the kind has. A null row is empty."""
        levels, items, weights = parsing.unnest(
            array, self._delimiters if delimiters is None else delimiters
        )
        if len(levels) > self._depth or (weights is not None and self.kind is not SparseData):
            raise ValueError(
                f"{printable(array.type)} is nested too deeply for {self.kind.__name__}"
            )
        values, valid = parsing.numbers(items, ids=not self._is_dense)
        if weights is not None:
            weights, has_weight = parsing.numbers(weights, ids=False)
            weights = weights if has_weight is None else np.where(has_weight, weights, 1)
        nested = Nested(levels or [None], values, weights)
        if valid is not None and not levels:
            nested, valid = parsing.without(nested, valid), None
        nested.levels.extend([None] * (self._depth - len(nested.levels)))
        if valid is None:
            return nested
        if not self._is_dense:
            return parsing.without(nested, valid)
        if self._filler is None or len(self._filler.values) != 1:
            raise ValueError("a vector contains a null, so it needs one number as the default")
        return nested._replace(values=np.where(valid, values, self._filler.values))

    def _parse_default(self) -> Nested:
        default = self._default
        if isinstance(default, Mapping):
            row = pa.array([list(default.items())], pa.map_(pa.int64(), pa.float32()))
        else:
            row = pa.array([default])
        nested = self._nested(row, self._delimiters if isinstance(default, str) else [])
        if self._is_dense and len(nested.values) != 1:
            self._learn_width(nested)
        return nested._replace(values=nested.values.astype("f4" if self._is_dense else "i8"))

    def _wide_filler(self) -> Nested:
        """A dense default of one number stands for a vector of it."""
        filler, width = self._filler, self._width or 1
        assert filler is not None
        if not self._is_dense or len(filler.values) != 1:
            return filler
        return Nested([*filler.levels[:-1], np.array([0, width])], filler.values.repeat(width))

    def _learn_width(self, nested: Nested) -> None:
        offsets = nested.levels[-1]
        if len(nested.values):
            self._set_width(1 if offsets is None else int(np.diff(offsets).max()))

    def _set_width(self, width: int) -> None:
        if self._width not in (None, width):
            raise ValueError(f"it has vectors of two widths, {self._width} and {width}")
        self._width = width

    def _as_vectors(self, nested: Nested) -> Nested:
        *outer, offsets = nested.levels
        self._learn_width(nested)
        width = self._width or 1
        if offsets is not None and len(nested.values) != (len(offsets) - 1) * width:
            lengths = np.diff(offsets)
            self._set_width(int(lengths.min(initial=width, where=lengths > 0)))
            if self._filler is None or len(self._filler.values) not in (1, width):
                raise ValueError("it has a null or an empty vector, and no default that fills it")
            vector = Nested([np.array([0, width])], np.resize(self._filler.values, width))
            gaps = np.flatnonzero(lengths == 0)
            nested = parsing.filled(Nested([offsets], nested.values), gaps, vector)
        return Nested(outer, nested.values.reshape(-1, width))

    @contextmanager
    def _failures(self, where: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, pa.ArrowNotImplementedError) as error:
            raise UsageError(
                f"{where}: the column {shown(self.column)} cannot be the feature "
                f"{shown(self.name)}: {printable(error)}. Change its settings in features=, or "
                "leave it out."
            ) from None

    def _wrong(self, cause: str) -> UsageError:
        return UsageError(f"features[{shown(self.name)}]: {cause}.")


def _fixed_width(kind: pa.DataType) -> int | None:
    """Return the size of the innermost lists of numbers, if the type fixes it."""
    *_, outer, items = [pa.null(), *schemas.walk(kind)]
    is_fixed = layouts.layout_of(outer) is layouts.Layout.FIXED_LIST and not lists.is_text(items)
    return outer.list_size if is_fixed else None


def parse_scalars(array: pa.Array, role: str, name: str, where: str) -> Any:
    """Return a column of labels or of sample weights as NumPy numbers."""
    try:
        array = lists.plain(array)
        if lists.is_text(array.type):
            raise ValueError("its values are text")
        values, valid = parsing.numbers(array, ids=pa.types.is_boolean(array.type))
        if valid is not None:
            raise ValueError("it has nulls")
    except ValueError as error:
        raise UsageError(
            f"{where}: the column {shown(name)} cannot be in {role}=: {printable(error)}. Use a "
            "column with a number in every row."
        ) from None
    return values
