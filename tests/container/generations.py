"""Objects that show whether they are whole: every part of one carries the same number."""

import numpy as np


def generation(number, large=2, items=300_000):
    """A few stores with parts of their own, a few that share one, and the stream."""
    return {
        "number": number,
        "large": [np.full(items, number, "i4") for _ in range(large)],
        "small": [np.full(10, number) for _ in range(3)],
    }


def number_of(obj):
    """Return the object's number, having checked that no other generation is mixed in."""
    assert len(obj["large"]) and len(obj["small"]) == 3
    for array in (*obj["large"], *obj["small"]):
        assert array.size and (array == obj["number"]).all()
    return obj["number"]
