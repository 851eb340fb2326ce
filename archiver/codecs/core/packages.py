"""The distribution and version behind a module, for the manifest and for error messages."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

from archiver.errors import MissingLibraryError, printable

_DISTRIBUTIONS = {
    **{name: name for name in ("cloudpickle", "numpy", "pandas", "polars", "pyarrow", "scipy")},
    **{name: name for name in ("dask", "datasets", "numcodecs", "xarray", "zarr")},
    **{name: name for name in ("jax", "jaxlib", "ml_dtypes")},
    "sklearn": "scikit-learn",
    "torch": "torch",
}
"""Modules with a `__version__`. For these, a dump need not search the installed packages."""


def describe(modules: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Return `{top-level module: (distribution, version)}`, for those that are installed."""
    tops = {module.partition(".")[0] for module in modules} - {"archiver", "__main__"}
    found = {top: _distribution(top) for top in sorted(tops - sys.stdlib_module_names)}
    return {top: package for top, package in found.items() if package}


@cache
def _distribution(top: str) -> tuple[str, str] | None:
    module = sys.modules.get(top)
    if top in _DISTRIBUTIONS and hasattr(module, "__version__"):
        return _DISTRIBUTIONS[top], str(module.__version__)  # type: ignore[union-attr]
    from importlib import metadata

    if version := _installed_version(top):
        return top, version
    if "-packages" in str(getattr(module, "__path__", None) or getattr(module, "__file__", "")):
        for name in metadata.packages_distributions().get(top, ()):
            if version := _installed_version(name):
                return name, version
    return None


def _installed_version(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except (metadata.PackageNotFoundError, ValueError):
        return None


def differences(written: Mapping[str, Sequence[str]]) -> str:
    """Return a sentence that lists the packages whose versions are not the writer's, or ""."""
    notes = []
    for distribution, version in written.values():
        here = _installed_version(distribution)
        if here is None or here.partition("+")[0] != version.partition("+")[0]:
            notes.append(printable(f"{distribution} {version} (here: {here or 'not installed'})"))
    return f" The archive was written with {', '.join(notes[:8])}." if notes else ""


def missing(
    url: str, error: ImportError, written: Mapping[str, Sequence[str]]
) -> MissingLibraryError:
    """Return the error for a module that an archive needs and this process cannot import."""
    top = (error.name or "").partition(".")[0]
    distribution, version = written.get(top) or (_DISTRIBUTIONS.get(top), "")
    if distribution and not (_installed_version(distribution) and top != error.name):
        wrote = f" (the writer had {printable(version)})" if version else ""
        remedy = f"Install the package {printable(distribution)}{wrote}"
    else:
        remedy = f"{differences(written).strip()} Make it importable, pass rename= if it has moved"
    failure = MissingLibraryError(
        f"{url}: loading needs a module that cannot be imported: {printable(error)}. "
        f"{remedy.strip()}, or select= a part that does not need it."
    )
    failure.name = error.name
    return failure
