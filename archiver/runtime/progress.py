"""Report progress in bytes, to a callback or as a progress bar."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from archiver.errors import UsageError

Progress = bool | Callable[[int, int], object]


class Meter:
    """Counts bytes from any thread. The total grows as more work becomes known."""

    def __init__(self, progress: Progress = False, label: str = "") -> None:
        if not callable(progress) and progress not in (True, False, None):
            raise UsageError("progress must be True, False, or a function of (done, total).")
        self._bar = _Bar(label) if progress and not callable(progress) else None
        self._report = progress if callable(progress) else self._bar
        self._lock = threading.Lock()
        self._done = self._total = 0
        self._expected: list[int] = []
        self.failure: Exception | None = None
        """The exception that the callback raised, so that it is not blamed on the archive."""

    def expect(self, size: int) -> None:
        # No lock: the main thread calls this, and Ctrl-C must not leave the workers blocked.
        if self._report is not None:
            self._expected.append(size)

    def advance(self, size: int, expected: int | None = None) -> None:
        """Count `size` bytes as done.

        If the total counted this work as `expected` bytes, correct it by the difference.
        """
        if self._report is None:
            return
        with self._lock:
            while self._expected:
                self._total += self._expected.pop()
            self._done += size
            self._total += 0 if expected is None else size - expected
            try:
                self._report(self._done, max(self._done, self._total))
            except Exception as error:
                self.failure = error
                raise

    def close(self) -> None:
        if self._bar:
            self._bar.close()


class _Bar:
    def __init__(self, label: str) -> None:
        self._label = label
        self._display: Any = None

    def __call__(self, done: int, total: int) -> None:
        if self._display is None:
            self._start()
        self._display.update(self._task, completed=done, total=total)

    def _start(self) -> None:
        from rich import progress
        from rich.console import Console

        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn(binary_units=True),
            progress.TransferSpeedColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(stderr=True),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._display.add_task(self._label)
        try:
            self._display.start()
        except RuntimeError:  # No new threads at exit. The bar is still drawn when it closes.
            return

    def close(self) -> None:
        display, self._display = self._display, None
        if display is not None:
            display.stop()
