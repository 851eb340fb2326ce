"""The settings of zarr's compressors and filters, which xarray keeps in a variable's encoding."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numcodecs

from archiver import kinds
from archiver.checks import require
from archiver.codecs.core.loader import Loader
from archiver.codecs.core.rules import expect, kind_rules
from archiver.codecs.core.saver import Saver

NUMCODECS = frozenset(
    """adler32 astype bitround blosc bz2 categorize crc32 crc32c delta fixedscaleoffset fletcher32
    gzip jenkins_lookup3 json2 lz4 lzma packbits quantize shuffle vlen-array vlen-bytes vlen-utf8
    zlib zstd""".split()  # noqa: SIM905
)
"""The codecs that only convert data, and run no code. "pickle" must never be listed here."""
CODECS = frozenset(
    ["blosc", "bytes", "crc32c", "gzip", "transpose", "vlen-bytes", "vlen-utf8", "zstd"]
    + [f"numcodecs.{name}" for name in NUMCODECS]
)
"""The same, by their names in zarr's format 3."""


def build_numcodec(loader: Loader | None, config: Any) -> Any:
    require(
        expect(config, dict)["id"] in NUMCODECS,
        f"{config['id']!r} is not one of the allowed codecs",
    )
    return numcodecs.get_codec(dict(config))


def _build_codec(loader: Loader | None, config: Any) -> Any:
    from zarr.registry import get_codec_class

    require(
        expect(config, dict)["name"] in CODECS,
        f"{config['name']!r} is not one of the allowed codecs",
    )
    return get_codec_class(config["name"]).from_dict(config)


def _reduce(codec: Any, saver: Saver) -> Any:
    if isinstance(codec, numcodecs.abc.Codec):
        kind, build, config = kinds.zarr_numcodec, build_numcodec, codec.get_config()
    else:
        kind, build, config = kinds.zarr_codec, _build_codec, codec.to_dict()
    with suppress(ValueError, LookupError):
        if type(build(None, config)) is type(codec):
            return kind, (config,)
    return NotImplemented


REDUCERS: dict[type, Any] = {numcodecs.abc.Codec: _reduce}
with suppress(ImportError):  # zarr-python 2 has only the codecs of numcodecs.
    from zarr.abc.codec import BaseCodec

    REDUCERS[BaseCodec] = _reduce
RULES = kind_rules(zarr_numcodec=build_numcodec, zarr_codec=_build_codec)
