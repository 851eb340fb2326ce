"""`Reserves`: Arrow columns that travel with a batch, through shared memory as its tensors do."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import torch

from archiver.codecs.frames import schemas


class Reserves:
    """The columns of a batch that `BatchReader(reserves=...)` passes on as Arrow."""

    def __init__(self, columns: pa.RecordBatch | None = None) -> None:
        self._columns = columns

    def get(self) -> pa.RecordBatch | None:
        """Get the reserved columns.

        Returns:
            A `pyarrow.RecordBatch`, or None if there are no such columns.
        """
        return self._columns

    def __repr__(self) -> str:
        return f"Reserves({'' if self._columns is None else self._columns.schema.names})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a tensor, which is all that torch's queues put in shared memory."""
        if self._columns is None:
            return Reserves, ()
        schema = self._columns.schema
        # Arrow's reader would call any class that a field's metadata names as its extension type.
        bare = pa.schema(schemas.map_fields(f, lambda each: each.remove_metadata()) for f in schema)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, bare) as writer:
            writer.write_batch(self._columns)
        return _unpack, (torch.frombuffer(bytearray(sink.getvalue()), dtype=torch.uint8), schema)


def _unpack(data: torch.Tensor, schema: pa.Schema) -> Reserves:
    # Through NumPy, which pins the storage: sharing the tensor again must not move its memory.
    batch = pa.ipc.open_stream(pa.py_buffer(data.numpy())).read_next_batch()
    return Reserves(pa.RecordBatch.from_arrays(batch.columns, schema=schema))
