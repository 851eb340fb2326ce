"""Add new public names, signatures and flags to the list: python -m tests.release.public_api"""

import dataclasses
import difflib
import importlib
import inspect
import io
import itertools

import typer

import archiver
from archiver.archive import StoreSummary
from archiver.cli.commands import app
from archiver.training import DuplicatedKeysError, keyed, reserves
from archiver.tree.outline import Outline
from tests.helpers import ROOT

PINNED = ROOT / "tests/release/public_api.txt"
NOT_MADE_BY_CALLERS = {"Archive", "Placeholder", "LazyArray", "Table"}
IN_A_BATCH = keyed.KeyedTensor, keyed.JaggedTensor, keyed.KeyedJaggedTensor, reserves.Reserves
ONLY_RETURNED = Outline, StoreSummary, *IN_A_BATCH
FIRST_BASES = {"ArchiveError", "CorruptArchiveError", "SignatureError"}
PROTOCOLS = {"__contains__", "__enter__", "__getitem__", "__iter__", "__len__", "__next__"}


def signature(function):
    found = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty)
        for each in found.parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(bare))


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("archiver")]
    found = {member for base in ours for member in vars(base)}
    if dataclasses.is_dataclass(cls):
        found |= {field.name for field in dataclasses.fields(cls)}
    for member in sorted(n for n in found if not n.startswith("_") or n in PROTOCOLS):
        value = getattr(cls, member, None)
        yield f"{name}.{member}{signature(value) if callable(value) else ''}"


def described(name, value):
    if isinstance(value, type) and issubclass(value, BaseException):
        bases = value.__mro__[1:-3]
        first = [base.__name__ for base in bases if is_in_first_release(base)]
        yield f"{name}: {', '.join(first) or 'Exception'}"
        yield from (f"{name}: also {base.__name__}" for base in bases if base.__name__ not in first)
    elif isinstance(value, type):
        yield name + ("" if value.__name__ in NOT_MADE_BY_CALLERS else signature(value))
        yield from members(name, value)
    else:
        yield name + (signature(value) if callable(value) else "")


def is_in_first_release(cls):
    """A released line never changes, so the bases that became public later get a line apart."""
    return not cls.__module__.startswith("archiver") or cls.__name__ in FIRST_BASES


def modules():
    """A module of the library is public if it has an `__all__`."""
    for file in sorted(ROOT.glob("archiver/**/*.py")):
        name = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if "\n__all__ = " in file.read_text("utf-8") and not name.startswith("archiver.cli"):
            yield importlib.import_module(name)


def names():
    """Yield each public name with its value, and then the classes that only calls return."""
    for module in modules():
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)
    for cls in ONLY_RETURNED:
        yield f"{cls.__module__}.{cls.__name__}", cls


def command_line(name, command):
    yield name
    places = itertools.count(1)
    for each in command.params:
        words = "/".join([*each.opts, *each.secondary_opts])
        if each.param_type_name == "argument":
            words = f"argument {next(places)}{'...' * (each.nargs < 0)}"
        elif not each.is_flag:
            words += " VALUE" + "..." * each.multiple
        default = "" if each.default in (None, False, (), []) else f" = {each.default}"
        yield f"{name} {words}{' (required)' * each.required}{default}"
    for inner, each in getattr(command, "commands", {}).items():
        yield from command_line(f"{name} {inner}", each)


def lines():
    outline = archiver.open(io.BytesIO(archiver.dumps(None))).outline()
    for module in modules():
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    yield from members("Archive.outline()", Outline)
    yield from members("Archive.stores[]", StoreSummary)
    for cls in IN_A_BATCH:
        yield from members(f"Batch's {cls.__name__}", cls)
    for made in (archiver.UntrustedError(""), DuplicatedKeysError(""), outline):
        yield from (f"{type(made).__name__}().{name}" for name in vars(made) if name[0] != "_")
    yield from command_line("$ archiver", typer.main.get_command(app))


def merged(pinned, current):
    """No line is ever removed. A call that gains an option is listed a second time."""
    for _, *ends in difflib.SequenceMatcher(None, pinned, current, autojunk=False).get_opcodes():
        yield from pinned[ends[0] : ends[1]]
        yield from (line for line in current[ends[2] : ends[3]] if line not in pinned)


if __name__ == "__main__":
    listed = merged(PINNED.read_text().splitlines(), list(lines()))
    PINNED.write_text("".join(f"{line}\n" for line in listed))
