"""Helpers for running work in this process: threads, progress, exit and the garbage collector."""

from archiver.runtime import exiting  # noqa: F401  (It must be imported before the exit begins.)
