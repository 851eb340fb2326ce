"""`Graph`, `Image`, `SavedModel` and imported tables in format 2.0. They load with no trust."""

from __future__ import annotations

from typing import Any

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core import rules
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import Rule, expect, kind_rules
from archiver.codecs.core.saver import Saver
from archiver.pickling.formats.graphlab.objects import Graph, Image, SavedModel


def _is_plain(obj: Any, cls: Any) -> bool:
    """A subclass, or an instance with more attributes, is pickled as any other object."""
    return type(obj) is cls and vars(obj).keys() == cls.__dataclass_fields__.keys()


def _reduce_image(image: Image, saver: Saver) -> Any:
    fields = image.width, image.height, image.channels, image.format, image.data
    return (kinds.graphlab_image, fields) if _is_plain(image, Image) else NotImplemented


def _reduce_graph(graph: Graph, saver: Saver) -> Any:
    return (kinds.graphlab_graph, (), vars(graph)) if _is_plain(graph, Graph) else NotImplemented


def _reduce_model(model: SavedModel, saver: Saver) -> Any:
    fields = model.name, model.files
    return (kinds.graphlab_model, fields) if _is_plain(model, SavedModel) else NotImplemented


def _set_tables(loader: Loader, graph: Graph, tables: Any) -> Graph:
    """Complete a blank graph. Its tables are state, so that an outline shows them by name."""
    graph.vertices, graph.edges = tables["vertices"], tables["edges"]
    return graph


def _table(loader: Loader, number: Any, labels: Any = None) -> Any:
    from archiver.pickling.formats.graphlab import streaming

    read = rules.rule_for(f"{kinds.PREFIX}arrow_table").build
    assert read is not None
    table = read(loader, number)
    require(table.num_columns == (1 if labels is None else len(expect(labels, list))), "bad labels")
    return streaming.restored(table, labels)


REDUCERS = {Image: _reduce_image, Graph: _reduce_graph, SavedModel: _reduce_model}
RULES = {
    **kind_rules(
        graphlab_image=lambda loader, *fields: Image(*fields),
        graphlab_model=lambda loader, name, files: SavedModel(name, files),
        graphlab_table=_table,
    ),
    f"{kinds.PREFIX}graphlab_graph": Rule(
        lambda loader: Graph.__new__(Graph), set_state=_set_tables
    ),
}
