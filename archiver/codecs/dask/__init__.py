"""Codecs for dask's arrays, frames and bags. They save the computed values, not the graphs."""
