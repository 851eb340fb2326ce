"""Where a table keeps its rows: in temporary files, in LMDB, or in a shared folder."""
