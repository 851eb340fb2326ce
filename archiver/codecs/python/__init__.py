"""Codecs for the standard library's types, time zones, and objects that save to a folder."""
