"""Queue the saves in the order of the calls, and report every failure of a background save.

Invariant: a caller holds no lock here, and never waits for a save that is waiting for the caller.
A save that a signal has interrupted cannot go on until the handler returns, so a save in the
handler overtakes the interrupted save.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Literal, TypeVar

from archiver.runtime import exiting, reentry
from archiver.runtime.latch import Latch
from archiver.storage.base import Job

_T = TypeVar("_T")
_Runner = Literal["caller", "thread"]

_FUTURE_SECONDS = 1.0

_inside: ContextVar[tuple[tuple[Turn, _Runner], ...]] = ContextVar("inside", default=())
"""The turns whose code has called the present code, or was stopped for it by a signal."""
_unreported: dict[Turn, Turns] = {}
"""Background saves that are running, or whose failure nobody has collected."""


class Turn:
    def __init__(self) -> None:
        self.process = os.getpid()
        self.overtaken_by: set[int] = set()
        """The steps that later calls have saved while this turn was stopped."""
        self.overtakes: list[Turn] = []
        self.failure: BaseException | None = None
        self.is_abandoned = False
        """Whether the caller of `delegate` was interrupted, and may be changing its state."""
        self._runner: dict[None, _Runner] = {}
        self._over, self._announced = Latch(), Latch()

    @property
    def is_open(self) -> bool:
        return self.process == os.getpid() and not self._announced.is_set

    @property
    def is_in_background(self) -> bool:
        return self._runner.get(None) == "thread"

    def claim(self, runner: _Runner) -> bool:
        """Decide who finishes this turn. The first claim wins, in one atomic step."""
        return self._runner.setdefault(None, runner) == runner

    def is_stopped_in(self, runner: _Runner) -> bool:
        """Whether the turn needs `runner` to go on. If so, no thread will take it over."""
        return self.is_open and not self._over.is_set and self.claim(runner)

    def wait(self) -> None:
        self._over.wait()
        # A signal handler may have stopped its thread inside the future's lock.
        self._announced.wait(_FUTURE_SECONDS)

    def leave(self) -> None:
        if self.claim("caller"):
            self._announced.set()
            self._over.set()

    def start(self, write: Job, owner: Turns) -> Future[None]:
        """Finish the turn on a new thread. If there can be none, do it now."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        future.add_done_callback(lambda _: self._announced.set())
        run, decided = copy_context().run, Latch()

        def work() -> None:
            is_ours = self.claim("thread")
            if is_ours:
                _unreported[self] = owner
            decided.set()
            if is_ours:
                run(self._finish, write, future)

        def launch() -> None:
            try:
                threading.Thread(target=work, name="archiver-checkpoint", daemon=False).start()
            except RuntimeError:
                decided.set()

        _wait_at_exit()
        # Ctrl-C inside `Thread.start` can leave the new thread blocked, and the exit with it.
        # Signals reach only the main thread, so a bare thread makes that call.
        with suppress(RuntimeError):
            _thread.start_new_thread(launch, ())
            decided.wait()
        if self.claim("caller"):
            write()
            return finished()
        decided.wait()
        return future

    def delegate(self, work: Callable[[Job], None], owner: Turns) -> Future[None]:
        """Like `start`, but wait until `work` ends, or calls the function that it is given.

        An error before then is raised here. Signals stop only the waiting caller, never `work`.
        """
        released, errors = Latch(), list[BaseException]()

        def run() -> None:
            try:
                work(released.set)
            except BaseException as error:
                if released.is_set:
                    raise
                errors.append(error)
            released.set()

        try:
            future = self.start(run, owner)
            released.wait()
        except BaseException:
            self.is_abandoned = True
            raise
        if errors:
            raise errors.pop()
        return future

    def _finish(self, write: Job, future: Future[None]) -> None:
        _inside.set(((self, "thread"),))
        try:
            write()
        except BaseException as error:
            self.failure = error
        else:
            del _unreported[self]
        self._over.set()
        if self.failure:
            if exiting.is_child_process():
                _report(self.failure)
            future.set_exception(self.failure)
        else:
            future.set_result(None)


def finished() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


class Turns:
    """The queue of one `Checkpoints`."""

    def __init__(self) -> None:
        self._queue: list[Turn] = []

    def __reduce__(self) -> tuple[type[Turns], tuple[()]]:
        """A copy starts with an empty queue. The original finishes and reports its own saves."""
        return Turns, ()

    def take(self, work: Callable[[Turn], _T]) -> _T:
        """Call `work` when the earlier turns are over, or cannot go on before it returns."""
        turn = Turn()
        try:
            return copy_context().run(self._run, turn, work)
        finally:
            turn.leave()  # Again, in case Ctrl-C came during the first call.

    def _run(self, turn: Turn, work: Callable[[Turn], _T]) -> _T:
        stopped = _enter()
        _inside.set((*_inside.get(), (turn, "caller")))
        try:  # The turn must be over before this context ends, or a handler would wait for it.
            self._queue.append(turn)
            queue = self._open_turns()
            turn.overtakes = _wait_for(queue[: queue.index(turn)], stopped)
            return work(turn)
        finally:
            turn.leave()

    def _open_turns(self) -> list[Turn]:
        for turn in self._queue[:]:
            if not turn.is_open:
                with suppress(ValueError):
                    self._queue.remove(turn)
        return self._queue[:]

    def read(self, work: Callable[[], _T]) -> _T:
        """Call `work` when the background save is over. Keep its failure for `raise_failure`."""

        def run() -> _T:
            _wait_for([turn for turn in self._open_turns() if turn.is_in_background], _enter())
            return work()

        return copy_context().run(run)

    def wait(self) -> None:
        """Wait for every save that has been called, and raise a failure."""
        _wait_for(self._open_turns(), _stopped())
        self.raise_failure()

    def raise_failure(self) -> None:
        """Raise the failure of a background save, once."""
        for turn, owner in _unreported.copy().items():
            has_failed = owner is self and turn.process == os.getpid() and turn.failure
            if has_failed and _unreported.pop(turn, None):
                raise has_failed


def _stopped() -> list[Turn]:
    """Return the turns, of any queue, that cannot go on until the present call returns."""
    return [turn for turn, runner in _inside.get() if turn.is_stopped_in(runner)]


def _enter() -> list[Turn]:
    stopped = _stopped()
    reentry.depth.set(len(stopped))
    return stopped


def _wait_for(turns: list[Turn], stopped: list[Turn]) -> list[Turn]:
    """Wait for the turns before the first stopped one, and return the rest."""
    for index, turn in enumerate(turns):
        if turn in stopped:
            return turns[index:]
        turn.wait()
    return []


def _report(error: BaseException) -> None:
    text = "".join(traceback.format_exception(error))
    with suppress(OSError, ValueError):  # Standard error is closed, or on the same full disk.
        print(f"archiver: a checkpoint was not saved:\n{text}", end="", file=sys.stderr, flush=True)


def _wait_for_all() -> list[BaseException]:
    turns = [turn for turn in _unreported.copy() if turn.process == os.getpid()]
    _wait_for(turns, [])
    return [turn.failure for turn in turns if turn.failure]


_wait_at_exit = cache(partial(exiting.before_pools_shut_down, _wait_for_all))


@atexit.register
def _report_at_exit() -> None:
    for failure in [] if exiting.is_child_process() else _wait_for_all():
        _report(failure)
