"""Helpers for running work in this process: threads, progress and the garbage collector."""
