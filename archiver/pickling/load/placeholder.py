"""`Placeholder`: what a load with `placeholders=True` gives for an object that it cannot build."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from archiver.errors import ArchiveError, UnpicklableError, printable
from archiver.names import public

_MODULE_GROUPS = ("_parameters", "_buffers", "_modules")


@public("archiver")
class Placeholder:
    """Stands for an object, a class or a function that was not built, and holds its saved parts.

    `placeholder.weights` is short for `placeholder.attributes["weights"]`, and also finds the
    parameters, buffers and submodules of a torch module. Calling a placeholder raises the error
    that a load without placeholders would raise for it. Dumping one raises `UnpicklableError`.
    Only a load makes placeholders, and a copy of a placeholder is that same placeholder.

    Attributes:
        name: The dotted name of the class or the function.
        args: The arguments with which the object would have been made.
        kwargs: The keyword arguments.
        state: What its `__setstate__` would have received, or None.
        list_items: The items that would have been appended to it.
        dict_items: The entries that would have been set in it.
    """

    __slots__ = ("_why", "args", "dict_items", "kwargs", "list_items", "name", "state")

    def __init__(self, name: str, why: Callable[[], ArchiveError]) -> None:
        self.name, self._why = name, why
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.state: Any = None
        self.list_items: list[Any] = []
        self.dict_items: dict[Any, Any] = {}

    @property
    def attributes(self) -> dict[str, Any]:
        """The instance's attributes and slots, if its state has pickle's usual form."""
        is_pair = type(self.state) is tuple and len(self.state) == 2
        parts = self.state if is_pair else (self.state,)
        return {key: part[key] for part in parts if isinstance(part, dict) for key in part}

    @property
    def reason(self) -> str:
        """Why the object was not built, and what would help."""
        return str(self._why())

    def __getattr__(self, name: str) -> Any:
        # Libraries obey special attributes, such as `__array_interface__`.
        if not name.startswith("__") and name not in self.__slots__:
            attributes = self.attributes
            for group in (attributes, *map(attributes.get, _MODULE_GROUPS)):
                if isinstance(group, dict) and name in group:
                    return group[name]
        raise AttributeError(f"{name!r} is not among the saved attributes of this placeholder")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        error = self._why()
        error.args = (f"{self!r} cannot be called. {error}",)
        raise error

    def __reduce__(self) -> NoReturn:
        raise UnpicklableError(
            f"{self!r} only stands for an object that was not loaded. Leave it out, save the parts "
            "that you need from it, or load the file again as its .reason says"
        )

    def __copy__(self) -> Placeholder:
        return self

    def __deepcopy__(self, memo: Any) -> Placeholder:  # pandas copies `attrs` in each operation.
        return self

    def __repr__(self) -> str:
        return f"<Placeholder for {printable(self.name, 120)}>"
