"""torch: tensors of every layout, Parameters, and the small values that go with them."""

import sys

if sys.byteorder != "little":
    raise ImportError("archived tensors are little-endian, and this machine is not")
