"""Classes for the archives of GraphLab Create, SFrame and Turi Create.

`archiver.load` opens these archives without the old libraries. It may return a `Graph`, an `Image`
or a `SavedModel`. `GLPickler` and `GLUnpickler` are for scripts that were written for GraphLab.
"""

from archiver.foreign.graphlab.picklers import GLPickler, GLUnpickler
from archiver.pickling.formats.graphlab.objects import Graph, Image, SavedModel

__all__ = ["GLPickler", "GLUnpickler", "Graph", "Image", "SavedModel"]
