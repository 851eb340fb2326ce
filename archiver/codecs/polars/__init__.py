"""Codecs for polars."""
