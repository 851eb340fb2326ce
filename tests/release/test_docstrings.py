"""The API reference is built from the docstrings, so each public call must have a whole one."""

import builtins
import inspect
import re

import pytest

import archiver
from tests.release import public_api

pytestmark = pytest.mark.quick

SECTION = re.compile(r"^(\w+):\n((?:(?: .*)?\n)+)", re.MULTILINE)
NOT_MADE_BY_CALLERS = public_api.NOT_MADE_BY_CALLERS | {
    cls.__name__ for cls in public_api.ONLY_RETURNED
}
CALLED_BY_FRAMEWORKS = re.compile(r"(Reader|Writer)\.\w+|ArchiverCallback\.on_\w+")
"""Hooks that torch or the Trainer calls. Those libraries define their arguments."""
RAISE_NOTHING = re.compile(
    r"(Archive|Unpickler|Shuffler)\.close|Session\.(stop|kill)"
    r"|Batch|\w+Data|PerRank|Graph|Image|SavedModel"  # Records, which check nothing.
    r"|(Keyed\w+|_Jagged|Reserves)\.\w+|Batch\.to_dict|Movable\.record_stream"
)
"""Calls with no error of their own, so that a `Raises:` section would be empty."""


def calls():
    """Yield each function, constructor and method that is public."""
    for value in {id(value): value for _, value in public_api.names()}.values():
        if inspect.isfunction(value):
            yield value
        elif isinstance(value, type):
            yield value
            for name, member in inspect.getmembers(value, inspect.isroutine):
                module = getattr(member, "__module__", None) or ""
                if not name.startswith("_") and module.startswith("archiver"):
                    yield member


def faults(call):
    text = inspect.cleandoc(call.__doc__ or "") + "\n"
    if not text.strip() or text.startswith(f"{call.__name__}("):  # A dataclass makes up its own.
        yield "has no docstring"
        return
    if CALLED_BY_FRAMEWORKS.fullmatch(call.__qualname__):
        return
    is_class = isinstance(call, type)
    if is_class and (issubclass(call, Exception) or call.__name__ in NOT_MADE_BY_CALLERS):
        return
    sections = dict(SECTION.findall(text))
    entries = {
        title: re.findall(r"^    \**([\w.]+):", body, re.M) for title, body in sections.items()
    }
    signature = inspect.signature(call)
    arguments = set(signature.parameters) - {"self"}
    described = {*entries.get("Args", ()), *entries.get("Attributes", ())}
    yield from (f"does not describe {name}" for name in sorted(arguments - described))
    yield from (f"has no argument {name}" for name in set(entries.get("Args", ())) - arguments)
    returns = not is_class and signature.return_annotation not in (None, "None")
    if returns and not sections.keys() & {"Returns", "Yields"}:
        yield "has no Returns:"
    if not entries.get("Raises") and not RAISE_NOTHING.fullmatch(call.__qualname__):
        yield "has no Raises:"
    for name in entries.get("Raises", ()):
        if not hasattr(archiver, name) and not hasattr(builtins, name):
            yield f"raises {name}, which is not public"


def test_every_public_call_describes_its_arguments_result_and_errors():
    found = {f"{call.__qualname__} {fault}" for call in calls() for fault in faults(call)}
    assert not found, "\n".join(sorted(found))
