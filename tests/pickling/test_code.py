"""Code that is pickled by value, and the classes of a script."""

import importlib
import sys

import cloudpickle
import numpy as np
import pytest

import archiver
from tests.helpers import forged_manifest, python

pytestmark = pytest.mark.quick

SCRIPT = """
    import dataclasses, enum, sys, archiver

    class Split(enum.Enum):
        TRAIN = 1

    @dataclasses.dataclass
    class Config:
        split: Split

        def describe(self):
            return f"{len(sys.argv)} {self.split.name}"

    if sys.argv[1] == "dump":
        archiver.dump({"config": Config(Split.TRAIN)}, sys.argv[2])
    else:
        print(archiver.open(sys.argv[2]).untrusted())
        for trusted in (True, [Config, Split], ["__main__.Config", "__main__.Split"]):
            config = archiver.load(sys.argv[2], trusted=trusted)["config"]
            assert isinstance(config, Config) and config == Config(Split.TRAIN)
"""


class Moved:
    pass


def test_a_scripts_class_is_its_own_in_the_next_run_and_travels_by_value_elsewhere(tmp_path):
    python(SCRIPT, "dump", path := tmp_path / "a")
    assert python(SCRIPT, "load", path).stdout == "['__main__.Config', '__main__.Split']\n"

    with pytest.raises(archiver.UntrustedError, match="trusted=True"):
        archiver.load(path, trusted=["__main__.Config", "__main__.Split"])
    assert archiver.load(path, trusted=True)["config"].describe().endswith(" TRAIN")
    renamed = archiver.load(path, trusted=True, rename={"__main__.Config": Moved})
    assert type(renamed["config"]) is Moved
    assert archiver.open(path).outline()["config"].type == "__main__.Config"


def test_a_module_that_is_registered_by_value_need_not_exist_later(tmp_path, monkeypatch):
    (tmp_path / "fleeting.py").write_text("FACTOR = 3\ndef scale(x):\n    return x * FACTOR\n")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("fleeting")
    cloudpickle.register_pickle_by_value(module)
    try:
        archiver.dump(module.scale, tmp_path / "a")
    finally:
        cloudpickle.unregister_pickle_by_value(module)
        del sys.modules["fleeting"]
    script = "import sys, archiver; print(archiver.load(sys.argv[1], trusted=True)(2))"
    assert python(script, tmp_path / "a").stdout == "6\n"


def test_functions_that_refer_to_each_other_are_built_when_selected():
    def is_even(n):
        return n == 0 or is_odd(n - 1)

    def is_odd(n):
        return n != 0 and is_even(n - 1)

    class Node:
        def make(self):
            return Node()

    data = archiver.dumps({"code": (is_even, Node())})
    even, node = archiver.loads(data, trusted=True, select="code")
    assert (even(6), even(7), type(node.make())) == (True, False, type(node))


def test_bytecode_of_another_python_is_refused_and_data_is_still_reached(tmp_path):
    archiver.dump({"f": lambda: 1, "x": np.arange(3)}, path := tmp_path / "a")
    with forged_manifest(path) as manifest:
        manifest["content"]["writer"]["python"] = "3.8.1"
    with pytest.raises(archiver.UnsupportedVersionError, match=r"Python 3\.8\.1.*select="):
        archiver.load(path, trusted=True)
    assert archiver.load(path, select="x").tolist() == [0, 1, 2]


def test_a_class_with_a_private_slot_travels_by_value(tmp_path):
    script = """
        import sys, archiver

        class Box:
            __slots__ = ("__hidden", "shown")

            def __init__(self):
                self.__hidden, self.shown = 1, 2

            def both(self):
                return self.__hidden, self.shown

        archiver.dump(Box(), sys.argv[1])
    """
    python(script, tmp_path / "a")

    assert archiver.load(tmp_path / "a", trusted=True).both() == (1, 2)
