"""The ordinary C unpickler, for a caller who trusts everything and wants the whole object."""

from __future__ import annotations

import pickle
from functools import partial
from typing import IO, Any

from archiver import kinds
from archiver.codecs.core.loader import Loader
from archiver.pickling.formats.joblib_files import WRAPPERS
from archiver.pickling.load import devices
from archiver.pickling.load.classes import stand_in
from archiver.pickling.load.old_pandas import FollowsMoves, is_pandas
from archiver.pickling.parse import old_names, python2
from archiver.pickling.parse.parser import RawDataAhead

_TIMESTAMP = ("pandas._libs.tslibs.timestamps.Timestamp", "pandas.Timestamp")
"""Up to pandas 1.2 it was called with arguments that now mean something else."""


class DirectUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], trust: FollowsMoves, loader: Loader) -> None:
        super().__init__(file)
        self._trust, self._loader = trust, loader
        self.has_pandas = False

    def find_class(self, module: str, name: str) -> Any:
        module, name = old_names.present(module, name)
        dotted = f"{module}.{name}"
        self.has_pandas = self.has_pandas or is_pandas(dotted)
        needs_graph = dotted in WRAPPERS or dotted in _TIMESTAMP or python2.is_old_pickler(dotted)
        if needs_graph and not self._loader.stream_size:  # Never in an archive.
            raise RawDataAhead
        self._trust.check([dotted], self._loader.url)
        if rule := self._trust.rule(dotted):
            if rule.build and module == kinds.__name__:
                return partial(rule.build, self._loader)
            return rule.value
        if self._trust.renamed(dotted) == dotted and not self._trust.moved(module, dotted):
            try:
                found = super().find_class(module, name)  # It knows Python 2's names too.
                return devices.placed(stand_in(found), self._loader)
            except AttributeError:
                pass  # Below, the same failure gets a better message.
        return self._trust.resolve(module, dotted)
