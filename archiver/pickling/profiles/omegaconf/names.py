"""The names in a pickled config."""

from archiver.pickling.profiles.catalog import dotted

METADATA = dotted({"omegaconf.base": "ContainerMetadata Metadata"})
NODES = dotted(
    {
        "base": "UnionNode",
        "dictconfig": "DictConfig",
        "listconfig": "ListConfig",
        "tupleconfig": "TupleConfig",
        "nodes": """AnyNode BooleanNode BytesNode EnumNode FloatNode IntegerNode
            InterpolationResultNode LiteralNode NoneNode PathNode StringNode""",
    },
    "omegaconf.",
)
TYPING = dotted({"typing": "Any Dict List Literal Optional Tuple Union"})
SUBSCRIPTS = frozenset({"_operator.getitem", "types.GenericAlias"})
"""The functions by which pickle makes `List[int]` and `list[int]`."""
ESCAPED = "omegaconf._missing._EscapedMissing"

NAMES = METADATA | NODES | TYPING | SUBSCRIPTS | {ESCAPED}
SHARED = TYPING | SUBSCRIPTS
"""The names that lose their rule if the caller trusts them by name."""
