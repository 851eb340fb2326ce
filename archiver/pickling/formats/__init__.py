"""The files other than archives that `load` opens. Each of them holds a pickle."""
