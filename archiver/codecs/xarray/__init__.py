"""Codecs for xarray's variables, indexes and attributes. Other codecs save the arrays inside."""
