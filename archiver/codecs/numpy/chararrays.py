"""The rule for `chararray`, kept apart because NumPy 2.5 warns when the name is looked up."""

from __future__ import annotations

import numpy as np

from archiver.codecs.core.rules import Rule

RULES = dict.fromkeys(("numpy.chararray", "numpy.char.chararray"), Rule(value=np.char.chararray))
