"""The frame store, which holds the tables of pandas, Arrow and polars in one format.

Columns are cut at the same rows into partitions. One column of one partition is a *cell*: the
buffers of an Arrow array. `docs/format.md` specifies the format. Nothing here imports pandas or
polars.
"""
