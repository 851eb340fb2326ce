"""A script with awkward classes. `dump FOLDER` saves each case, and `load FOLDER` checks them."""

import abc
import copyreg
import ctypes
import dataclasses
import datetime
import enum
import functools
import sys
import threading
import typing
from pathlib import Path

import archiver
from tests.pickling import hooks

LOCK = threading.Lock()
T = typing.TypeVar("T")
UserId = typing.NewType("UserId", int)


class Plugin(abc.ABC):
    tags: typing.ClassVar = []
    enabled = False

    def __init_subclass__(cls, *, tag, enabled=True):
        Plugin.tags.append(tag)
        cls.enabled = enabled

    @abc.abstractmethod
    def run(self): ...


class Resize(Plugin, tag="resize", enabled=False):
    def run(self):
        return self.tags, self.enabled


class Frozen(type):
    def __new__(cls, name, bases, body, *, spare):
        return super().__new__(cls, name, bases, {**body, "size": len(body["fields"]) + spare})

    def __init__(cls, *args, spare):
        pass

    def __setattr__(cls, name, value):
        raise TypeError("frozen")

    def __len__(cls):
        return 0


class Schema(metaclass=Frozen, spare=1):
    fields = ("a", "b")


class Keyed(hooks.NeedsKey, key="k"):
    name = "keyed"


class Box(typing.Generic[T]):
    def __init_subclass__(cls, *, depth):
        super().__init_subclass__()
        cls.depth = depth


class Crate(Box[T], depth=2):
    class Label:
        pass


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    x: int
    tags: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class WithDefault:
    x: int


WithDefault.DEFAULT = WithDefault(2)


class Point(typing.NamedTuple):
    x: int
    y: int = 2


class Far:
    level = 1


class Near(Far):
    pass


class Other:
    level = 2


class Both(Near, Other):
    level = 2


class Split(enum.Enum):
    TRAIN = ("train", 0.8)
    TEST = ("test", 0.2)
    FIT = TRAIN

    def __init__(self, folder, share):
        self.share = share


Split.TRAIN.next = Split.TEST


class Coded(bytes, enum.Enum):
    def __new__(cls, code, old_code):
        member = bytes.__new__(cls, [code])
        member._value_ = code
        cls._value2member_map_[old_code] = member
        return member


class Opcode(Coded):
    ADD = (3, 30)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2
    ALL = 3


class Holiday(datetime.date, enum.Enum):
    NEW_YEAR = (2020, 1, 1)


class Guarded:
    def __init__(self, x):
        self.x, self.lock = x, threading.Lock()


class Made(type):
    pass


def made(name):
    return Made(name, (), {"lock": threading.Lock()})


copyreg.pickle(Guarded, lambda guarded: (Guarded, (guarded.x,)))
copyreg.pickle(Made, lambda cls: (made, (cls.__name__,)))


class Locks:
    def get(self):
        with LOCK:
            return 1

    @classmethod
    def of_class(cls):
        with LOCK:
            return 2

    @staticmethod
    def alone():
        with LOCK:
            return 3


class Inherits(Locks):
    pass


def locks():
    with LOCK:
        return 4


class Cached:
    @functools.lru_cache  # noqa: B019
    def get(self):
        return 1


class Dispatches:
    @functools.singledispatchmethod
    def get(self, x):
        return x


class Pair(ctypes.Structure):
    _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_double))


@dataclasses.dataclass
class User:
    id: UserId


@dataclasses.dataclass(frozen=True)
class Key:
    x: int

    def name(self):
        return NAMES[self]


class Packed:
    def __init__(self, x):
        self.x = x

    def __getstate__(self):
        return {"packed": self.x}

    def __setstate__(self, state):
        self.x = state["packed"]

    def total(self):
        return self.x + OFFSET.x


class TwoPartError(Exception):
    def __init__(self, message, code):
        super().__init__(message)


def last_error():
    return ERROR.args


NAMES, OFFSET, ERROR = {Key(1): "one"}, Packed(2), TwoPartError("no", 1)

BY_VALUE = {
    "class keywords": (Resize(), lambda v: v.run() == (["resize"], False)),
    "abstract": (Plugin, lambda v: v.__abstractmethods__ == {"run"} and not isinstance(1, v)),
    "metaclass": (Schema, lambda v: (v.size, type(v).__name__) == (3, "Frozen")),
    "a library's keywords": (Keyed(), lambda v: (v.key, v.name) == ("k", "keyed")),
    "generic": (Crate[int](), lambda v: v.depth == 2 and type(v)[str].__args__ == (str,)),
    "nested": (Crate.Label(), lambda v: type(v).__qualname__ == "Crate.Label"),
    "slots": (Slotted(1), lambda v: v == type(v)(1, []) and not hasattr(v, "__dict__")),
    "fields": (Slotted, lambda v: dataclasses.fields(v)[0].default is dataclasses.MISSING),
    "own instance": (WithDefault(1), lambda v: type(v)(2) == v.DEFAULT),
    "named tuple": (Point(1), lambda v: (v, v.y) == ((1, 2), 2)),
    "two bases": (Both(), lambda v: v.level == 2),
    "enum": (Split.TRAIN, lambda v: (v.share, v.next.share) == (0.8, 0.2)),
    "enum alias": (Split, lambda v: v["FIT"] is v.TRAIN and len(v) == 2),
    "enum with __new__": (Opcode.ADD, lambda v: (v, v.value, type(v)(30)) == (b"\3", 3, v)),
    "flag": (Access.ALL, lambda v: type(v)["ALL"] is v and (v ^ 1).name == "WRITE"),
    "enum of dates": (Holiday.NEW_YEAR, lambda v: v.year == 2020),
    "copyreg": (Guarded(1), lambda v: v.x == 1 and not v.lock.locked()),
    "copyreg of a metaclass": ((made("New")(), Far()), lambda v: type(v[0]).__name__ == "New"),
}
BY_NAME = {
    "Locks": ((Locks().get, Locks.of_class, Locks.alone), lambda v: [f() for f in v] == [1, 2, 3]),
    "Inherits": (Inherits(), lambda v: type(v) is Inherits),
    "locks": (locks, lambda v: v is locks),
    "Cached": (Cached(), lambda v: v.get() == 1),
    "Dispatches": (Dispatches(), lambda v: v.get(5) == 5),
    "Pair": (Pair(1, 0.5), lambda v: (v.a, v.b) == (1, 0.5)),
    "User": (User(UserId(1)), lambda v: v == User(UserId(1))),
    "Key": (Key(1), lambda v: v.name() == "one"),
    "Packed": (Packed(1), lambda v: v.total() == 3),
    "last_error": (last_error, lambda v: v() == ("no",)),
}

if __name__ == "__main__":
    for case, (value, check) in (BY_VALUE | BY_NAME).items():
        path = Path(sys.argv[2], f"{case}.zip")
        if sys.argv[1] == "dump":
            archiver.dump(value, path, durable=False)
        assert check(archiver.load(path, trusted=True)), case
    assert Plugin.tags == ["resize"]
    assert archiver.load(Path(sys.argv[2], "Pair.zip"), trusted=[Pair]).b == 0.5
    assert archiver.load(Path(sys.argv[2], "locks.zip"), trusted=[locks]) is locks
    assert archiver.load(Path(sys.argv[2], "metaclass.zip"), trusted=[Schema]) is Schema
