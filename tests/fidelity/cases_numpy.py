"""NumPy and SciPy cases."""

import numpy as np
import scipy.sparse

from tests.fidelity.corpus import (
    MIB,
    ROWS,
    Corpus,
    cycle,
    floats,
    ints,
    objects,
    odd_floats,
    source_path,
    words,
)
from tests.fidelity.exact import same

CASES = Corpus()
case = CASES.add


class Measured(np.ndarray):
    """A subclass that carries its attribute through pickle, as subclasses are meant to."""

    def __array_finalize__(self, parent):
        self.unit = getattr(parent, "unit", None)

    def __reduce__(self):
        builder, args, state = super().__reduce__()
        return builder, args, (state, self.unit)

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.unit = state[1]


@case()
def np_float_bits():
    return [odd_floats("f8"), odd_floats("f4", 2 * ROWS), odd_floats("f2", 4 * ROWS)]


@case()
def np_fortran_order():
    return np.asfortranarray(floats(300, 200))


@case()
def np_permuted_axes():
    return floats(30, 40, 50).transpose(1, 2, 0)


@case()
def np_negative_strides():
    return floats(400, 300)[::-1, ::-2]


@case()
def np_views_of_base():
    base = floats(400, 300)
    return {"head": base[:200], "base": base, "transposed": base.T, "column": base[:, 7]}


@case(max_bytes=MIB)
def np_small_slice_of_big():
    return floats(16 * ROWS)[ROWS : 2 * ROWS]


@case(max_bytes=MIB)
def np_broadcast():
    return np.broadcast_to(floats(), (16, ROWS))


@case()
def np_same_array_twice():
    array = floats()
    return {"first": array, "again": [array]}


@case()
def np_equal_but_separate():
    return [np.zeros(ROWS), np.zeros(ROWS), np.zeros(ROWS, "i8")]


@case()
def np_read_only():
    frozen = floats()
    frozen.flags.writeable = False
    return {"frozen": frozen, "writable": floats(seed=1)}


@case()
def np_structured_aligned():
    dtype = np.dtype([("flag", "u1"), ("at", "f8", (2,)), ("tag", "S3")], align=True)
    array = np.zeros(ROWS, dtype)
    array["flag"], array["at"], array["tag"] = ints(2), floats(ROWS, 2), b"a\0b"
    return array


@case()
def np_datetime_units():
    stamps, spans = ints(10**6).astype("M8[D]"), ints(10**6).astype("m8[25us]")
    stamps[1] = spans[2] = "NaT"
    return [stamps, spans]


@case()
def np_big_endian():
    return [floats().astype(">f8"), ints(10**6, 2 * ROWS).astype(">i4")]


@case()
def np_dtype_metadata():
    return ints(3).astype(np.dtype("i8", metadata={"labels": {"cat": 0, "dog": 1}}))


@case()
def np_object_mixed():
    values = 1, True, 1.0, "1", b"1", None, float("nan"), (1,), [1], 2**70
    return objects(*values, size=2 * ROWS).reshape(200, -1)


@case()
def np_fixed_width_text():
    return [np.array(words(), "U16"), np.array(cycle(b"", b"a\0b", b"\xff" * 9), "S9")]


@case()
def np_string_dtype():
    dtype = np.dtypes.StringDType(na_object=None)
    return np.array(cycle("", None, "ends in nul\0", "長い" * 20), dtype)


@case()
def np_masked():
    return np.ma.MaskedArray(floats(), mask=ints(4) == 0, fill_value=-999.0)


@case()
def np_matrix_and_recarray():
    return [floats(200, 200).view(np.matrix), np.rec.fromarrays([floats(), ints(9)], names="x,n")]


@case(data_only=False)
def np_subclass_with_attribute():
    array = floats().view(Measured)
    array.unit = "kelvin"
    return array


@case()
def np_tiny_zero_d_and_scalars():
    return [np.array(-0.0), np.float32(1.5), np.bool_(True), np.datetime64("2020", "Y")]


@case()
def np_empty():
    return [np.empty((0, 3), "f4"), np.empty((ROWS, 0), "i2"), np.empty(0, object)]


@case()
def np_memmap():
    array = np.memmap(source_path("values.bin"), "f8", "w+", shape=(200, 200))
    array[:] = floats(200, 200)
    return array


def same_next_draws(original, restored):
    same(original.integers(99, size=9, dtype="u4"), restored.integers(99, size=9, dtype="u4"))
    same(original.spawn(1)[0].random(3), restored.spawn(1)[0].random(3), "spawned draws")


@case(then=same_next_draws)
def np_generator_state():
    generator = np.random.default_rng(7)
    generator.spawn(2)
    generator.integers(99, size=3, dtype="u4")  # Leaves half of a 64-bit draw in the state.
    return generator


@case()
def sp_csr_unsorted_with_zeros():
    data = floats()
    data[::5] = 0.0
    return scipy.sparse.csr_array((data, ints(900), np.arange(0, ROWS + 1, 40)), (1000, 900))


@case()
def sp_coo_duplicates():
    return scipy.sparse.coo_matrix((floats(), (ints(99), ints(99, seed=1))), (100, 120))


@case()
def sp_csc_matrix_and_dia():
    return [
        scipy.sparse.csc_matrix(floats(300, 300).astype("f4")),
        scipy.sparse.dia_array((floats(2, ROWS), [3, -1]), (ROWS, ROWS)),
    ]
