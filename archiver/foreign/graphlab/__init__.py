"""The archives of GraphLab Create, SFrame and Turi Create, read with none of them installed.

`archiver.load` opens them by itself. Here are the classes that it may return, and the two that old
scripts import.
"""

from archiver.foreign.graphlab.picklers import GLPickler, GLUnpickler
from archiver.pickling.formats.graphlab.objects import Graph, Image, SavedModel

__all__ = ["GLPickler", "GLUnpickler", "Graph", "Image", "SavedModel"]
