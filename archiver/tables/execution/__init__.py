"""Run a table's operators as tasks, in local processes or on a Dask cluster."""
