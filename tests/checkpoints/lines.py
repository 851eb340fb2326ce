"""Stop a call at its Nth line in archiver, as a signal would, and check the folder afterwards."""

import os
import sys

import numpy as np

import archiver

PACKAGE = os.path.dirname(archiver.__file__)


def state_of(value):
    return {"value": value, "a": np.full(9000, value), "b": np.full(9000, -value)}


def value_of(state):
    """Return the value that a state was made from, and check all of it."""
    expected = state_of(state["value"])
    assert all(np.array_equal(state[key], expected[key]) for key in expected)
    return state["value"]


def listed(checkpoints):
    """Load every listed step."""
    return {step: value_of(checkpoints.load(step)) for step in checkpoints.steps()}


def at_line(number, handler, call):
    """Call `handler` before that line of this thread runs.

    Return the file and the function of each line that ran.
    """
    lines = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            lines.append((frame.f_code.co_filename.removeprefix(PACKAGE), frame.f_code.co_name))
            if len(lines) == number:
                handler()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)
    return lines


def ctrl_c():
    raise KeyboardInterrupt
