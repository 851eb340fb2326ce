"""NumPy's random generators, from archives and from plain pickles."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core import table
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect, kind_rules
from archiver.codecs.core.saver import Saver

_BIT_GENERATORS = {name: getattr(np.random, name) for name in table.NUMPY_BIT_GENERATORS}
_MAX_POOL_SIZE = 1 << 12
_MAX_SEED_DEPTH, _MAX_SEED_ITEMS = 8, 1 << 20


def _reduce_seeds(seeds: np.random.SeedSequence, saver: Saver) -> Any:
    if type(seeds) is not np.random.SeedSequence:
        return NotImplemented
    state = seeds.entropy, seeds.spawn_key, seeds.pool_size, seeds.n_children_spawned
    return kinds.numpy_seed_sequence, state


def _reduce_bits(bits: np.random.BitGenerator, saver: Saver) -> Any:
    if _BIT_GENERATORS.get(type(bits).__name__) is not type(bits):
        return NotImplemented
    return kinds.numpy_bit_generator, (bits.state, bits.seed_seq)


def _reduce_generator(generator: np.random.Generator, saver: Saver) -> Any:
    if type(generator) is not np.random.Generator:
        return NotImplemented
    return kinds.numpy_generator, (generator.bit_generator,)


def _reduce_random_state(generator: Any, saver: Saver) -> Any:
    if type(generator) is not np.random.RandomState:
        return NotImplemented
    state = generator.get_state(legacy=False)
    return kinds.numpy_random_state, (generator._bit_generator, state["has_gauss"], state["gauss"])


def _seeds(loader: Loader, entropy: Any, key: Any, pool_size: Any, spawned: Any) -> Any:
    require(expect(pool_size, int) <= _MAX_POOL_SIZE, "the seed pool is too large")
    require(_is_seed(entropy) and _is_seed(key), "a seed is not made of numbers")
    return np.random.SeedSequence(
        entropy, spawn_key=expect(key, tuple), pool_size=pool_size, n_children_spawned=spawned
    )


def _is_seed(seed: Any) -> bool:
    """Check a seed, its depth and its size: NumPy flattens any sequence by recursion in C."""
    pending, count = [(seed, 0)], 0
    while pending:
        value, level = pending.pop()
        if isinstance(value, np.ndarray):
            if type(value) is not np.ndarray and value.ndim != 1:
                return False  # Each row of a matrix is a matrix, without end.
            count += math.prod(max(length, 1) for length in value.shape)
            if value.dtype.hasobject and count <= _MAX_SEED_ITEMS:
                pending.append((value.tolist(), level + (not value.ndim)))
        elif isinstance(value, list | tuple):
            count += len(value)
            pending += ((item, level + 1) for item in value)
        elif isinstance(value, range):
            count += len(value)
        elif not isinstance(value, int | str | np.integer):
            return False
        if level > _MAX_SEED_DEPTH or count > _MAX_SEED_ITEMS:
            return False
    return True


def _checked_state(state: Any) -> Any:
    """Check the positions in a state: NumPy indexes its buffers by them with no bounds check."""
    name = expect(expect(state, dict)["bit_generator"], str)
    if name == "MT19937":
        require(0 <= expect(state["state"]["pos"], int) <= 624, "bad generator state")
    if name == "Philox":
        require(0 <= expect(state["buffer_pos"], int) <= 4, "bad generator state")
    return state


def _bits(loader: Loader, state: Any, seeds: Any = None) -> Any:
    cls = _BIT_GENERATORS[_checked_state(state)["bit_generator"]]
    if seeds is None:  # Seeded in the legacy way, which keeps no seed sequence.
        bits = cls(0)
        if hasattr(bits, "_legacy_seeding"):
            bits._legacy_seeding(0)
    else:
        require(isinstance(seeds, np.random.bit_generator.ISeedSequence), "not a seed sequence")
        bits = cls(seeds)
    bits.state = state
    return bits


def _as_bits(source: Any) -> Any:
    """NumPy has pickled a bit generator as itself, as its class, and as its name."""
    if isinstance(source, np.random.BitGenerator):
        return source
    cls = _BIT_GENERATORS[source.__name__ if isinstance(source, type) else expect(source, str)]
    return cls(0)


def _random_state(loader: Loader, bits: Any, has_gauss: Any, gauss: Any) -> Any:
    state = {**_as_bits(bits).state, "has_gauss": has_gauss, "gauss": gauss}
    generator = np.random.RandomState(bits)
    generator.set_state(state)
    return generator


def _plain_bits_state(loader: Loader, blank: Any, state: Any) -> Any:
    return _bits(loader, *state) if type(state) is tuple else _bits(loader, state)


def _plain_generator_state(loader: Loader, generator: Any, state: Any) -> Any:
    if isinstance(generator, np.random.RandomState):
        if type(state) is tuple:  # Before NumPy 1.17.
            name, key, position, has_gauss, gauss = state
            state = {"bit_generator": name, "has_gauss": has_gauss, "gauss": gauss}
            state["state"] = {"key": key, "pos": position}
        generator.set_state(_checked_state(state))
    else:
        generator.bit_generator.state = _checked_state(state)
    return generator


def _plain_seeds(loader: Loader, cls: Any, checksum: Any, state: Any) -> Any:
    blank = np.random.SeedSequence(0)
    return blank if state is None else _plain_seeds_state(loader, blank, state)


def _plain_seeds_state(loader: Loader, blank: Any, state: Any) -> Any:
    entropy, spawned, _, pool_size, key = expect(state, tuple)
    return _seeds(loader, entropy, key, pool_size, spawned)


def _plain_generator(cls: Any) -> Rule:
    def build(loader: Loader, bits: Any = "MT19937", *_: Any) -> Any:
        return cls(_as_bits(bits))

    return Rule(build, set_state=_plain_generator_state)


REDUCERS = {
    np.random.SeedSequence: _reduce_seeds,
    np.random.BitGenerator: _reduce_bits,
    np.random.Generator: _reduce_generator,
    np.random.RandomState: _reduce_random_state,
}

RULES = {
    **kind_rules(
        numpy_seed_sequence=_seeds,
        numpy_bit_generator=_bits,
        numpy_generator=lambda loader, bits: np.random.Generator(_as_bits(bits)),
        numpy_random_state=_random_state,
    ),
    **{
        f"numpy.random.{module}.{name}": Rule(value=_BIT_GENERATORS[name])
        for name, module in table.NUMPY_BIT_GENERATORS.items()
    },
    # NumPy 1.24 to 1.26 pass it to the next two as an argument, which they do not need.
    "numpy.random._pickle.__bit_generator_ctor": Rule(
        lambda loader, source: _as_bits(source), object(), _plain_bits_state
    ),
    "numpy.random._pickle.__generator_ctor": _plain_generator(np.random.Generator),
    "numpy.random._pickle.__randomstate_ctor": _plain_generator(np.random.RandomState),
    "numpy.random.bit_generator.SeedSequence": Rule(value=np.random.SeedSequence),
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": Rule(
        _plain_seeds, set_state=_plain_seeds_state
    ),
}
