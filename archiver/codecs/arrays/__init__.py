"""Layouts of arrays that several libraries share."""
