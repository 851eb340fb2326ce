"""Turn what the user typed into the library's arguments, and argument names back into flags."""

from __future__ import annotations

import json
import re
import sys
from contextlib import closing
from typing import IO, Any, TextIO

from archiver.container.encryption.keys import DecryptWith
from archiver.errors import UsageError
from archiver.pickling.load.contents import Contents
from archiver.pickling.load.trust import Trust
from archiver.pickling.profiles.catalog import PROFILES
from archiver.storage import StorageOptions

STANDARD_STREAM = "-"

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_RENAMED_FLAGS = {"text_format": "--from", "trusted": "--trust"}


def as_flag(name: str, value: object, *, takes_keys: bool) -> str:
    """Spell one of the library's arguments as a flag: `header=0` as `--header 0`."""
    if name == "select":  # Messages use it as a verb, as in "select= the data".
        return "name the key of" if takes_keys else "use select= in Python to load"
    if name == "storage_options" and isinstance(value, dict):
        settings = " and ".join(f"{key}={json.dumps(each)}" for key, each in value.items())
        return f"{settings} to --storage-option or --source-option"
    if name == "trusted" and isinstance(value, list):
        return " ".join(f"--trust-profile {profile.name}" for profile in value)
    flag = _RENAMED_FLAGS.get(name, f"--{name.replace('_', '-')}")
    return flag if value is None or value is True else f"{flag} {value!r}"


def storage_options_of(settings: list[str] | None) -> StorageOptions:
    """Parse KEY=VALUE settings. A value that is not valid JSON stays a string.

    Errors never quote a value, because it may be a secret.
    """
    options = {}
    for key, equals, text in (setting.partition("=") for setting in settings or ()):
        if not key or not equals:
            raise UsageError("a storage option is not KEY=VALUE. Write it as in anon=true.")
        try:
            options[key] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            options[key] = text
    return options


def metadata_of(settings: list[str] | None) -> dict[str, str]:
    """Parse KEY=VALUE settings. Every value stays text, so that `1.10` does not become `1.1`."""
    metadata: dict[str, str] = {}
    for setting in settings or ():
        key, equals, text = setting.partition("=")
        if not key or not equals:
            raise UsageError(
                f"--metadata {setting!r} is not KEY=VALUE. Write it as in license=CC-BY-4.0."
            )
        if metadata.setdefault(key, text) != text:
            raise UsageError(f"--metadata has two values for {key!r}. Leave one out.")
    return metadata


def source_of(path: str) -> str | IO[bytes]:
    """Return the path to read, or stdin for `-`. Stdin can be opened only once."""
    if path != STANDARD_STREAM:
        return path
    return _redirected(sys.stdin, "stdin", "Pipe a file in")


def opened(
    path: str,
    options: StorageOptions,
    signed_by: list[str] | None,
    decrypt_with: DecryptWith = None,
) -> closing[Contents]:
    """Open the archive or the file that a command reads."""
    return closing(Contents(source_of(path), options, signed_by or None, decrypt_with or None))


def target_of(path: str, force: bool, options: StorageOptions = None) -> str | IO[bytes]:
    """Return the path of a new archive, or stdout for `-`. Only `force` allows a path in use."""
    from archiver.foreign.output import unused

    if path == STANDARD_STREAM:
        return _redirected(sys.stdout, "stdout", "Redirect it to a file or a pipe")
    return path if force else unused(path, options)


def _redirected(stream: TextIO | None, name: str, remedy: str) -> IO[bytes]:
    if stream is None or stream.isatty():
        state = "closed" if stream is None else "a terminal"
        raise UsageError(f"- means {name}, which is {state}. {remedy}, or name a path.")
    return stream.buffer


def trusted_of(names: list[str] | None, profiles: list[str] | None, everything: bool) -> Any:
    Trust(names or ())  # A malformed name is an error even if the file needs none.
    for name in profiles or ():
        if name not in PROFILES:
            raise UsageError(f"--trust-profile {name!r} is unknown. Use {' or '.join(PROFILES)}.")
    return everything or [*(names or ()), *(PROFILES[name] for name in profiles or ())]


def compression_of(text: str) -> str | None:
    return None if text == "none" else text


def seconds_of(text: str, flag: str) -> float:
    if not (age := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])|0", text)):
        raise UsageError(
            f"{flag} {text!r} is not an age. Give a number and a unit, as in 12h or 7d."
        )
    return float(age[1]) * _SECONDS[age[2]] if age[1] else 0


def size_of(text: str, flag: str, *, decimal: bool = False) -> int:
    """With `decimal`, 1KB is 1,000 bytes. 1K and 1KiB are always 1,024."""
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?B)?)?", text, re.I)):
        raise UsageError(f"{flag} {text!r} is not a size. Give a number and a unit, as in 256M.")
    base = 1000 if decimal and size[3] in ("B", "b") else 1024
    return int(float(size[1]) * base ** " KMGT".index((size[2] or " ").upper()))
