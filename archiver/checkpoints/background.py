"""Run one save at a time on a thread, and never lose its failure."""

from __future__ import annotations

import atexit

# A save may first import boto3 while the interpreter exits, when this module refuses to load.
import concurrent.futures.thread  # noqa: F401
import os
import sys
import threading
import traceback
from concurrent.futures import Future

from archiver.storage.base import Job

_unreported: dict[Future[None], int] = {}
"""Saves that nobody has waited for, with the process that began each."""


class Background:
    def __init__(self) -> None:
        self._pending: Future[None] | None = None

    def start(self, save: Job) -> Future[None]:
        """Begin a save. The caller has called `wait`."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                save()
            except BaseException as error:
                future.set_exception(error)
            else:
                _unreported.pop(future, None)
                future.set_result(None)

        _unreported[future] = os.getpid()
        self._pending = future
        try:
            # The interpreter waits at exit for a thread that is no daemon, if it began in time.
            if not threading.main_thread().is_alive():
                raise RuntimeError
            threading.Thread(target=run, name="archiver-checkpoint", daemon=False).start()
        except RuntimeError:
            run()
            self.wait()  # There may be no later call to raise a failure from.
        return future

    def settle(self) -> None:
        """Wait for the save in flight, and keep its failure for `wait`."""
        if self._pending and _unreported.get(self._pending) == os.getpid():
            self._pending.exception()

    def wait(self) -> None:
        """Wait for the save in flight, and raise its failure, once."""
        self.settle()
        future, self._pending = self._pending, None
        if future and _unreported.pop(future, None) == os.getpid():
            future.result()


@atexit.register
def _report_at_exit() -> None:
    for future, process in list(_unreported.items()):
        if process == os.getpid() and (error := future.exception()):
            print("archiver: a checkpoint was not saved:", file=sys.stderr)
            traceback.print_exception(error)
