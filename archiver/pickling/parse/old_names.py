"""The names that older releases of NumPy and torch gave to things on the allow-list.

A stream is read as if it had the present name. Python 2's names come from `pickle`'s own table.
"""

from __future__ import annotations

_PRESENT = {
    "numpy.complex192": "numpy.clongdouble",
    "numpy.complex256": "numpy.clongdouble",
    "numpy.float96": "numpy.longdouble",
    "numpy.float128": "numpy.longdouble",
    "numpy.string_": "numpy.bytes_",
    "numpy.unicode_": "numpy.str_",
    "numpy.core.defchararray.chararray": "numpy.char.chararray",
    "numpy.core.defmatrix.matrix": "numpy.matrix",
    "numpy.core.memmap.memmap": "numpy.memmap",
    "numpy.core.records.recarray": "numpy.rec.recarray",
    "numpy.core.records.record": "numpy.record",
    "numpy.matrixlib.defmatrix.matrix": "numpy.matrix",
    "numpy.core._multiarray_umath._reconstruct": "numpy.core.multiarray._reconstruct",
    "numpy.core._multiarray_umath.scalar": "numpy.core.multiarray.scalar",
    "numpy.random.__RandomState_ctor": "numpy.random._pickle.__randomstate_ctor",
    **{
        f"numpy.random._bit_generator.{name}": f"numpy.random.bit_generator.{name}"
        for name in ("SeedSequence", "__pyx_unpickle_SeedSequence")
    },
    **{
        f"numpy.random.{name.lower()}.{name}": f"numpy.random._{name.lower()}.{name}"
        for name in ("MT19937", "PCG64", "Philox", "SFC64")
    },
    "torch.tensor._rebuild_from_type": "torch._tensor._rebuild_from_type_v2",
    "torch._tensor._rebuild_from_type": "torch._tensor._rebuild_from_type_v2",
    "torch._utils._rebuild_sparse_csr_tensor": "torch._utils._rebuild_sparse_tensor",
    "torch.storage._UntypedStorage": "torch.storage.UntypedStorage",
}


def present(module: str, name: str) -> tuple[str, str]:
    if (found := _PRESENT.get(f"{module}.{name}")) is None:
        return module, name
    module, _, name = found.rpartition(".")
    return module, name
