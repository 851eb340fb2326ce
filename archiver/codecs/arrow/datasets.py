"""`pyarrow.dataset`: its rows are saved, never the names of its files."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds

from archiver.codecs.arrow.streams import save_stream
from archiver.codecs.saver import Saver


def _batches(dataset: ds.Dataset) -> Iterator[pa.RecordBatch]:
    yield from dataset.to_batches(batch_readahead=1, fragment_readahead=1, use_threads=False)


def _reduce_dataset(dataset: ds.Dataset, saver: Saver) -> Any:
    return save_stream(dataset, dataset.schema, partial(_batches, dataset), saver)


def _reduce_scanner(scanner: ds.Scanner, saver: Saver) -> Any:
    return save_stream(scanner, scanner.projected_schema, scanner.to_batches, saver)


REDUCERS = {ds.Dataset: _reduce_dataset, ds.Scanner: _reduce_scanner}
