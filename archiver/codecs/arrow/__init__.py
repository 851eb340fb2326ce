"""Codecs for Arrow's tables, arrays, streams, types and scalars."""
