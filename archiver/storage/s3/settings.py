"""Turn `storage_options` into a boto3 client, and keep it for later calls."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import boto3
import botocore
from botocore.config import Config

from archiver.errors import UsageError
from archiver.runtime import reentry
from archiver.storage import retries
from archiver.storage.base import check_option_names
from archiver.storage.pacing import pace_pools

_TEXTS = ("key", "secret", "token", "profile", "endpoint_url")
_TABLES = ("client_kwargs", "config_kwargs", "s3_additional_kwargs")
_FLAGS = ("anon", "requester_pays", "use_ssl")
_ALIASES = {"username": "key", "password": "secret"}
_IGNORED = {
    *("default_block_size", "default_cache_type", "default_fill_cache", "cache_regions"),
    *("skip_instance_cache", "use_listings_cache", "listings_expiry_time", "max_paths"),
    *("asynchronous", "loop", "batch_size", "fixed_upload_size", "version_aware"),
    "local_expiry_check",
}
"""Options of s3fs that tune caches and buffers which this back end does not have."""
_KEPT_CLIENTS = 8
_CONCURRENCY = 32

_clients: dict[str, Connection] = {}
_building = threading.RLock()  # A signal handler may connect while its thread is connecting.


def _forget_clients() -> None:
    """A forked child must not speak on its parent's sockets, nor wait for its parent's lock."""
    global _building
    _building = threading.RLock()
    _clients.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_clients)


def checked_options(given: Mapping[str, Any], url: str) -> dict[str, Any]:
    """Return the options, with those that s3fs spells in its own way in boto3's terms."""
    options = {name: value for name, value in given.items() if name not in _IGNORED}
    for alias, name in _ALIASES.items():
        if (value := options.pop(alias, None)) and options.setdefault(name, value) != value:
            raise UsageError(f"{url}: storage_options have both {alias!r} and {name!r}. Give one.")
    check_option_names(options, (*_TEXTS, *_FLAGS, "max_concurrency", *_TABLES), url)
    kinds = (_TEXTS, str, "a string"), (_FLAGS, bool, "a bool"), (_TABLES, Mapping, "a dict")
    for names, kind, noun in kinds:
        for name in names:
            if not isinstance(options.get(name), kind | None):
                raise UsageError(f"{url}: storage_options[{name!r}] must be {noun}.")
    if bool(options.get("key")) != bool(options.get("secret")):
        raise UsageError(f"{url}: storage_options need both 'key' and 'secret', or neither.")
    if type(requests := concurrency(options)) is not int or requests < 1:
        raise UsageError(f"{url}: storage_options['max_concurrency'] must be an int of 1 or more.")
    if options.pop("requester_pays", None):
        extras = options.get("s3_additional_kwargs") or {}
        options["s3_additional_kwargs"] = {"RequestPayer": "requester", **extras}
    if (use_ssl := options.pop("use_ssl", None)) is not None:
        options["client_kwargs"] = {"use_ssl": use_ssl, **(options.get("client_kwargs") or {})}
    return options


def concurrency(options: Mapping[str, Any]) -> int:
    """Return the most requests that one read keeps in flight."""
    requests = options.get("max_concurrency")
    return _CONCURRENCY if requests is None else requests


def current_owner() -> tuple[int, int]:
    return os.getpid(), reentry.depth.get()


class Connection:
    """A client, with the process that made it and the depth of the calls that may use it."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.owner = current_owner()
        self.wants_bare_etags = self.has_listed = False
        config = {
            "connect_timeout": retries.CONNECT_SECONDS,
            "read_timeout": retries.SILENCE_SECONDS,
            "max_pool_connections": max(concurrency(options), _CONCURRENCY),
            "retries": {"mode": "standard", "total_max_attempts": 1},  # See `Retries`.
            # Some servers store boto3's checksum trailer inside the object.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **({"signature_version": botocore.UNSIGNED} if options.get("anon") else {}),
            **(options.get("config_kwargs") or {}),
        }
        # SHA-256 of each body would take longer than sending it.
        config["s3"] = {"payload_signing_enabled": False, **(config.get("s3") or {})}
        named = {
            "aws_access_key_id": options.get("key"),
            "aws_secret_access_key": options.get("secret"),
            "aws_session_token": options.get("token"),
            "endpoint_url": options.get("endpoint_url"),
        }
        arguments = {**(options.get("client_kwargs") or {})}
        arguments.update({name: value for name, value in named.items() if value})
        merged = Config(**config)
        if theirs := arguments.pop("config", None):
            merged = merged.merge(theirs)
        session = boto3.Session(profile_name=options.get("profile"))
        self.client = session.client("s3", config=merged, **arguments)
        with suppress(AttributeError):  # botocore has no public way to its connections.
            http = self.client._endpoint.http_session
            pace_pools(http._manager)
            http._pool_classes_by_scheme = http._manager.pool_classes_by_scheme  # For proxies.


def connect(options: Mapping[str, Any], stale: Connection | None = None) -> Connection:
    """Return a client for the options and for the AWS settings as they are now, but not `stale`."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    files = (
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
    )
    key = repr((options, settings, [_changed_at(file) for file in files], reentry.depth.get()))
    with _building:
        found = _clients.pop(key, None)
        _clients[key] = Connection(options) if found is None or found is stale else found
        if len(_clients) > _KEPT_CLIENTS:
            del _clients[next(iter(_clients))]
        return _clients[key]


def _changed_at(path: str) -> int | None:
    try:
        return os.stat(os.path.expanduser(path)).st_mtime_ns
    except OSError:
        return None
