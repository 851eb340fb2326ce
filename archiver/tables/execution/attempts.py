"""Send a task to a worker, and bring back its result or its exception.

User objects travel already pickled, so the transport itself never fails to serialize them.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from archiver.errors import ArchiveError, TableError, UnpicklableError, printable
from archiver.tables.encoding import shipping
from archiver.tables.execution.tasks import Task


class TaskSpec(NamedTuple):
    function: Callable[..., Any]
    """Called with a `Task`, the inputs and the shared arguments."""
    partition: int
    target: str
    inputs: tuple[Any, ...]
    shared: bytes


class Outcome(NamedTuple):
    result: bytes = b""
    errors: tuple[bytes, ...] = ()
    """Alternative pickles of the exception, the most faithful first."""
    place: str = ""
    trace: str = ""


class WorkerTraceback(Exception):
    """The cause of an exception that was raised in a worker."""


def pack(arguments: tuple[Any, ...]) -> bytes:
    try:
        return shipping.dumps(arguments)
    except Exception as error:
        raise UnpicklableError(
            f"the function cannot be sent to the workers: {printable(error, 400).rstrip('.')}. "
            "It may use only objects that cloudpickle can pickle."
        ) from error


@shipping.in_task()
def attempt(spec: TaskSpec) -> Outcome:
    task = Task(spec.partition, spec.target)
    try:
        result = spec.function(task, *spec.inputs, *shipping.loads(spec.shared))
        task.set_key()
        return Outcome(shipping.dumps(result))
    except BaseException as error:
        # Our errors name their own key, which may be earlier than the task's current key.
        if isinstance(error, ArchiveError):
            task.set_key()
        trace = "".join(traceback.format_exception(error))
        return Outcome(b"", tuple(_pickles_of(error)), task.place(), trace)


def _pickles_of(error: BaseException) -> Iterator[bytes]:
    def portable(value: Any) -> Any:
        try:
            shipping.loads(shipping.dumps(value))
        except Exception:
            return repr(value)
        return value

    with suppress(Exception):
        data = shipping.dumps(error)
        # Unpickling calls `__init__(*args)`, which can change the message of a custom class.
        if str(shipping.loads(data)) == str(error):
            yield data
    with suppress(Exception):
        state = {name: portable(value) for name, value in vars(error).items()}
        yield shipping.dumps((type(error), tuple(map(portable, error.args)), state))


def result_of(outcome: Outcome) -> Any:
    """Return what the task returned, or raise what it raised."""
    if not outcome.trace:
        return shipping.loads(outcome.result)
    error = _rebuilt(outcome)
    with suppress(Exception):  # What `add_note` does, from Python 3.11.
        notes = [*getattr(error, "__notes__", ()), f"Raised in a worker, {outcome.place}."]
        vars(error)["__notes__"] = notes
    raise error from WorkerTraceback(f"{outcome.place}:\n{outcome.trace.rstrip()}")


def _rebuilt(outcome: Outcome) -> BaseException:
    for data in outcome.errors:
        with suppress(Exception):
            error = shipping.loads(data)
            if type(error) is tuple:
                cls, args, state = error
                error = cls.__new__(cls)
                error.args = args
                vars(error).update(state)
            return error
    return TableError(
        f"a worker raised an exception that cannot be rebuilt here: "
        f"{printable(outcome.trace.rstrip().splitlines()[-1], 400)}"
    )
