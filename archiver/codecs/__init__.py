"""Codecs turn one library's objects into stores and back. They describe I/O, and do none.

A codec module may define:

- `REDUCERS`: `{class: function(obj, saver)}`. A function returns what `__reduce__` would, or
  `NotImplemented` to leave the object to pickle. It gets instances of subclasses too.
- `RULES`: `{name: Rule}`, for the names that `table` gives to the module.
- `STORES`: `{store kind: function(store, views, loader)}`, each returning an `Incoming`.
"""
