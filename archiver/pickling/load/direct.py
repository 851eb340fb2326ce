"""The ordinary C unpickler, for a caller who trusts everything and wants the whole object."""

from __future__ import annotations

import pickle
from functools import partial
from typing import IO, Any

from archiver import kinds
from archiver.codecs.core.loader import Loader
from archiver.pickling.formats.joblib_files import RAW_READERS
from archiver.pickling.load.classes import stand_in
from archiver.pickling.load.trust import Trust
from archiver.pickling.parse import python2
from archiver.pickling.parse.parser import RawDataAhead


class DirectUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], trust: Trust, loader: Loader) -> None:
        super().__init__(file)
        self._trust, self._loader = trust, loader

    def find_class(self, module: str, name: str) -> Any:
        dotted = f"{module}.{name}"
        needs_graph = dotted in RAW_READERS or python2.is_old_pickler(dotted)
        if needs_graph and not self._loader.stream_size:  # Never in an archive.
            raise RawDataAhead
        self._trust.check([dotted], self._loader.url)
        if rule := self._trust.rule(dotted):
            if rule.build and module == kinds.__name__:
                return partial(rule.build, self._loader)
            return rule.value
        if self._trust.renamed(dotted) == dotted:
            try:
                return stand_in(super().find_class(module, name))  # It knows Python 2's names too.
            except AttributeError:
                pass  # Below, the same failure gets a better message.
        return self._trust.resolve(module, dotted)
