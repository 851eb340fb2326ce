import numpy as np
import pytest
from scipy import sparse

import archiver
from tests.fidelity.exact import same
from tests.helpers import round_trip

pytestmark = pytest.mark.quick

FORMATS = ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"]
DENSE = np.array([[0, 1, 0, 2], [3, 0, 0, 0]])


@pytest.mark.parametrize("trusted", [(), True])
@pytest.mark.parametrize("family", ["array", "matrix"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_exact_and_usable(format, family, trusted):
    cls = getattr(sparse, f"{format}_{family}")
    matrices = [cls(DENSE.astype(dtype)) for dtype in ("?", "i2", "c16")] + [cls((0, 3))]
    matrices[0].source = "survey"

    loaded = round_trip(matrices, trusted=trusted)

    same(matrices, loaded)
    assert loaded[0].source == "survey"
    assert (loaded[1] @ loaded[1].T).toarray().tolist() == (DENSE @ DENSE.T).tolist()


def test_other_numbers_of_dimensions_are_exact():
    arrays = [cls(DENSE[0]) for cls in (sparse.coo_array, sparse.csr_array, sparse.dok_array)]
    arrays.append(sparse.coo_array(DENSE.reshape(2, 2, 2)))

    same(arrays, round_trip(arrays))


def test_wide_and_unsorted_indices_stay_so():
    matrix = sparse.csr_array((np.ones(3), np.array([2, 0, 2]), np.array([0, 3])), (1, 3))

    loaded = round_trip(matrix)

    same(matrix, loaded)
    assert not loaded.has_sorted_indices and not loaded.has_canonical_format


def test_outline_shows_dtype_and_shape(tmp_path):
    archiver.dump(sparse.csr_array(DENSE.astype("f4")), tmp_path / "a")

    with archiver.open(tmp_path / "a") as archive:
        assert repr(archive.outline()).startswith("scipy.sparse.csr_array float32 [2, 4] ")


@pytest.mark.parametrize(
    ("format", "spoil"),
    [
        ("csr", lambda m: m.indices.put(0, 4)),
        ("csc", lambda m: m.indices.put(0, -1)),
        ("csr", lambda m: m.indptr.put(1, 9)),
        ("csc", lambda m: m.indptr.put(1, 3)),
        ("csr", lambda m: setattr(m, "indptr", m.indptr[1:])),
        ("bsr", lambda m: m.indices.put(0, 4)),
        ("coo", lambda m: m.coords[1].put(0, 4)),
        ("coo", lambda m: setattr(m, "data", m.data[:1])),
        ("dia", lambda m: setattr(m, "offsets", m.offsets[:1])),
        ("dok", lambda m: m._dict.update({(2, 0): 1})),
        ("lil", lambda m: m.rows[0].__setitem__(0, 4)),
        ("lil", lambda m: m.data[0].pop()),
    ],
)
def test_index_that_points_outside_is_refused(format, spoil):
    matrix = sparse.coo_array(DENSE).asformat(format)
    spoil(matrix)

    with pytest.raises(archiver.CorruptArchiveError, match="scipy_sparse refuses"):
        round_trip(matrix)
