"""Change one thing in a real model's pickle, load it under the profile, and predict with it.

Run as a script, this forks a child for each model, and prints what became of the children.
"""

import contextlib
import copyreg
import gc
import json
import mmap
import os
import pickle
import random
import resource
import signal
import sys
import types
import warnings
from functools import partial

import numpy as np

import archiver
from tests.pickling.profiles import models

_FAR = [-(2**31), -(10**8), -2, -1, 0, 1, 10**8, 2**31 - 1]


class Recipe:
    """What pickle stores for an object, in a form that a test can change."""

    def __init__(self, call, args):
        self.call, self.args, self.state, self.pairs = call, args, None, None

    def __reduce__(self):
        return self.call, tuple(self.args), self.state, None, self.pairs and iter(self.pairs)

    def __getitem__(self, key):
        return self.state[key]

    def __setitem__(self, key, value):
        self.state[key] = value


def recipe(obj, memo=None):
    """Return a copy of a model in which each of scikit-learn's objects is a `Recipe`."""
    memo = {} if memo is None else memo
    if id(obj) in memo:
        return memo[id(obj)][1]
    if type(obj) in (list, tuple):
        return type(obj)(recipe(each, memo) for each in obj)
    if type(obj) is dict:
        return {key: recipe(each, memo) for key, each in obj.items()}
    if type(obj) is np.ndarray:
        copy = obj.copy()
        for place in np.ndindex(obj.shape) if obj.dtype == object else ():
            copy[place] = recipe(obj[place], memo)
        return copy
    cls = type(obj)
    if not cls.__module__.startswith(("sklearn.", "scipy.sparse", "scipy.interpolate")):
        return obj
    call, args, state, _, pairs = (*obj.__reduce_ex__(4), None, None, None)[:5]
    if call is copyreg.__newobj__:
        if len(args) > 1:
            return obj
        call, args = copyreg._reconstructor, (cls, object, None)
    made = Recipe(call, list(args))
    memo[id(obj)] = obj, made
    made.state = recipe(state, memo)
    made.pairs = pairs and recipe(list(pairs), memo)
    return made


def _places(value, put, seen):
    """Yield each value under this one, with a function that replaces it."""
    yield value, put
    if id(value) in seen:
        return
    seen[id(value)] = value
    if type(value) is Recipe:
        yield from _places(value.state, lambda new: setattr(value, "state", new), seen)
        if value.call is not copyreg._reconstructor:
            yield from _places(value.args, lambda new: None, seen)
    elif type(value) is tuple:
        for at, each in enumerate(value):
            yield from _places(
                each, lambda new, i=at: put((*value[:i], new, *value[i + 1 :])), seen
            )
    elif type(value) in (dict, list) or (type(value) is np.ndarray and value.dtype == object):
        keys = (
            value
            if type(value) is dict
            else np.ndindex(np.shape(value))
            if type(value) is np.ndarray
            else range(len(value))
        )
        for key in list(keys)[:40]:
            yield from _places(value[key], lambda new, key=key: value.__setitem__(key, new), seen)


def _bent_array(values, rng):
    if values.dtype.kind in "iuV" and values.size and rng.random() < 0.7:
        copy = values.copy()
        column = copy[rng.choice(copy.dtype.names)] if copy.dtype.names else copy
        place = rng.choice([0, rng.randrange(column.size), slice(None)])
        column.flat[place] = np.array(rng.choice([*_FAR, len(values)])).astype(column.dtype)
        return copy
    changes = [
        lambda: values[:0],
        lambda: values[:1],
        lambda: values[:-1],
        lambda: values[..., :1].copy(),
        lambda: values[::-1].copy(),
        lambda: values.T.copy(),
        lambda: np.tile(values, 50),
        lambda: np.concatenate([values] * 50),
    ]
    return rng.choice(changes)() if values.ndim else None


def _bent(value, others, rng):
    if rng.random() < 0.15:
        return rng.choice([None, rng.choice(others)])
    if isinstance(value, np.ndarray):
        return _bent_array(value, rng)
    if isinstance(value, bool | np.bool_):
        return not value
    if isinstance(value, int | np.integer):
        return rng.choice([*_FAR, value - 1, value + 1])
    if isinstance(value, str):
        return rng.choice(["precomputed", "brute", "kd_tree", "manhattan", "zero", "linear"])
    if type(value) in (list, tuple):
        return rng.choice([value[:-1], value[::-1], value * 2])
    if type(value) is dict and value:
        gone = rng.choice(list(value))
        return {key: each for key, each in value.items() if key != gone}
    alike = [each for each in others if type(each) is type(value)]
    return rng.choice(alike) if type(value) is Recipe else rng.choice([np.nan, np.inf, -1.0, 0.0])


def bent_pickle(name, seed):
    """Return a model's pickle with one or two changes. Arrays are the likeliest to be changed."""
    rng, root = random.Random(f"{name} {seed}"), recipe(models.fitted(name).model)
    for _ in range(rng.choice([1, 1, 2])):
        places = list(_places(root, None, {}))[1:]
        weights = [_weight(value) for value, _ in places]
        ((value, put),) = rng.choices(places, weights)
        put(_bent(value, [each for each, _ in places], rng))
    return pickle.dumps(root)


def _weight(value):
    if isinstance(value, np.ndarray):
        return 20 if value.dtype.kind in "iuV" else 8
    return 0.3 if value is None or isinstance(value, float | str | type | types.FunctionType) else 1


def _try_seeds(name, seeds, load, seconds, notes):
    """Count the models that are refused, and those that load. Note each seed before it is tried."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open("/proc/self/statm") as file:
        room = int(file.read().split()[0]) * mmap.PAGESIZE + (1 << 29)
    resource.setrlimit(resource.RLIMIT_AS, (room, room))
    for seed in seeds:
        notes[0] = seed
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            data = bent_pickle(name, seed)
        except RecursionError:  # An object has become its own argument.
            continue
        try:
            model = load(data)
        except archiver.ArchiveError:
            notes[1] += 1
            continue
        notes[2] += 1
        with contextlib.suppress(Exception):
            for predict in models.predictions(model, models.fitted(name).data):
                with contextlib.suppress(Exception):
                    predict()


def outcome(name, seeds, load, seconds=30):
    """Return the wait status of a child that tries the seeds, its last seed, and its counts."""
    models.fitted(name)
    gc.freeze()  # Or else the collector makes the child copy every page.
    notes = np.frombuffer(mmap.mmap(-1, 24), np.int64)
    if not (child := os.fork()):
        status = 1
        try:
            _try_seeds(name, seeds, load, seconds, notes)
            status = 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)
    status = os.waitpid(child, 0)[1]
    return dict(zip(("status", "seed", "refused", "loaded"), [status, *notes.tolist()]))


def checked(name, count):
    return outcome(name, range(count), partial(archiver.loads, trusted=[archiver.profiles.sklearn]))


def unchecked(name, count):
    """Return the first outcome of a fully trusted load that is not an endless loop."""
    seed, load = 0, partial(archiver.loads, trusted=True)
    while (found := outcome(name, range(seed, count), load, 0.2))["status"] == signal.SIGPROF:
        seed = found["seed"] + 1
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first = pickle.dumps(models.fitted("Ridge").model)
    archiver.loads(first, trusted=[archiver.profiles.sklearn])  # The children share its imports.
    print(json.dumps([globals()[how](name, count) for how, name, count in json.loads(sys.argv[1])]))
