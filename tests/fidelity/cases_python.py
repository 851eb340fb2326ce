"""Plain Python and scikit-learn cases."""

import collections
import dataclasses
import datetime as dt
import enum
import threading
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from zoneinfo import ZoneInfo

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from tests.fidelity.corpus import MIB, Corpus, floats, ints, odd_floats
from tests.fidelity.exact import expect, require, same

CASES = Corpus()
case = CASES.add

Batch = collections.namedtuple("Batch", "inputs labels")


class Split(enum.Enum):
    TRAIN = "train"
    TEST = "test"


@dataclasses.dataclass(frozen=True)
class Config:
    split: Split
    means: np.ndarray


class Slotted:
    __slots__ = ("never_set", "weights")


class Cache:
    """Reads its array while it is being restored, so a placeholder will not do."""

    def __init__(self, values):
        self.__setstate__({"doubled": values * 2})

    def __getstate__(self):
        return {"doubled": self.values * 2}

    def __setstate__(self, state):
        self.values = state["doubled"] / 2
        self.lock = threading.Lock()


class Fresh:
    """Hands pickle a short-lived array, whose id() the next one is likely to reuse."""

    def __init__(self, values):
        self.values = values

    def __reduce__(self):
        return Fresh, (self.values.copy(),)


def same_result(original, restored):
    same(original(3), restored(3), "result")


def same_predictions(original, restored):
    inputs = floats(20, original.n_features_in_, seed=9)
    same(original.predict_proba(inputs), restored.predict_proba(inputs), "predictions")


def working_dataclass(original, restored):
    expect(["rate", "weights"], [f.name for f in dataclasses.fields(restored)], "fields")
    require(dataclasses.replace(restored, rate=2.0).rate == 2.0, "replace() had no effect")


@case(data_only=False, then=same_result)
def py_lambda():
    return lambda x, scale=2: np.sqrt(x) * scale


@case(data_only=False, then=same_result)
def py_closure_over_array():
    table = floats()

    def lookup(i):
        return table[i]

    return lookup


@case(data_only=False, then=same_result)
def py_local_class():
    class Scaler:
        offsets = floats(seed=1)

        def __init__(self):
            self.weights = floats()

        def __call__(self, i):
            return self.weights[i] + self.offsets[i]

    return Scaler()


@case(data_only=False, then=working_dataclass)
def py_local_dataclass():
    @dataclasses.dataclass
    class Run:
        rate: float
        weights: np.ndarray

    return Run(0.1, floats())


@case(data_only=False)
def py_dataclass_enum_namedtuple():
    return [Config(Split.TEST, floats()), Batch(floats(seed=1), ints(9))]


@case(data_only=False)
def py_slots():
    holder = Slotted()
    holder.weights = floats()
    return holder


@case(data_only=False)
def py_getstate():
    return Cache(floats())


@case(data_only=False)
def py_short_lived_arrays():
    return [Fresh(floats(seed=seed)) for seed in range(8)]


@case()
def py_cycle_with_array():
    node = {"weights": floats(), "children": []}
    node["children"].append((node, node["weights"]))
    return node


@case()
def py_cycle_through_object_array():
    array = np.empty(2, object)
    array[0], array[1] = floats(), {"owner": array}
    return array


@case()
def py_zoneinfo_datetimes():
    repeated_hour = dt.datetime(2021, 10, 31, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    return [repeated_hour, repeated_hour.replace(fold=1), dt.timedelta(-1, 1, 1)]


@case()
def py_standard_values():
    return {
        "numbers": [-(2**200), *odd_floats(size=7).tolist(), 1j, Decimal("1.10"), Fraction(1, 3)],
        "text": ["\ud800", "\0", PurePosixPath("a/b"), uuid.UUID(int=7)],
        "sets": [{1, "a"}, frozenset({(1, 2)}), range(1, 9, 2), slice(None, 3)],
        "collections": [collections.deque([1], 5), collections.defaultdict(list, a=[1])],
    }


@case()
def py_awkward_keys():
    keys = ["a/b", "a.b", "A.B", "..", "", "k" * 300, 1, "1", (1, 2), None]
    return {key: floats(seed=seed) for seed, key in enumerate(keys)}


@case()
def py_big_bytes():
    raw = np.random.default_rng(0).bytes(MIB)
    buffer = bytearray(raw)
    return [raw, buffer, buffer]


@case()
def py_ten_thousand_small_arrays():
    return {f"item{i}": np.full(8, i, "f4") for i in range(10_000)}


@case()
def py_deep_nesting():
    value = floats()
    for depth in range(300):
        value = [value] if depth % 2 else {"inner": value}
    return value


@case(data_only=False, then=same_predictions)
def sk_pipeline_with_lambda():
    steps = FunctionTransformer(lambda x: np.tanh(x)), StandardScaler(), GaussianNB()
    return make_pipeline(*steps).fit(floats(12, 33_000), np.arange(12) % 2)


@case(data_only=False, then=same_predictions)
def sk_forest():
    forest = RandomForestClassifier(2, random_state=0)
    return forest.fit(floats(14_000, 2), ints(5, 14_000))
