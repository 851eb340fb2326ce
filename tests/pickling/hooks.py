"""Stands for a library whose base class needs a keyword and a body."""


class NeedsKey:
    def __init_subclass__(cls, *, key):
        assert cls.name
        cls.key = key
