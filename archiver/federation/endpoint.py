"""`Federation`: the object with which one party sends and receives the messages of one job."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

from archiver.archive import Archive
from archiver.container.encryption.envelope import Audience, audience
from archiver.container.encryption.keys import (
    DecryptWith,
    EncryptTo,
    identities,
)
from archiver.container.signing.keys import PublicKey, SignedBy, SignWith, private_key, public_keys
from archiver.errors import SignatureError, UsageError
from archiver.federation import receiving, sending
from archiver.federation.parties import Party, checked_parties, checked_text
from archiver.federation.slots import Slot, inbox
from archiver.names import public
from archiver.pickling.load.trust import Trust, Trusted, listed
from archiver.storage import StorageOptions, locate

if TYPE_CHECKING:
    from archiver.tables import Session

_Keys = TypeVar("_Keys")


@public("archiver.federation")
class Federation:
    """Send values to other parties of a job, and receive theirs, through shared storage.

    Args:
        url: The folder that all parties reach, as a path or a URL.
        job_id: Any text. Jobs in one folder do not see each other's messages.
        party: The party that this process acts as.
        session: Where received Tables are kept. By default, where `archiver.load` would put them.
        sign_with: This party's private key, or the path of it.
        peers: Each sender's public key, or several. With it, every message must be signed by its
            sender.
        encrypt_to: Each recipient's public key, or several. It is often the same as `peers`. With
            it, every message is encrypted, and sending to a party without a key is an error.
        decrypt_with: This party's private key, for the encrypted messages that it receives.
        trusted: What loading a message may call, as in `archiver.load`.
        storage_options: Credentials and settings for the URL's back end.

    Raises:
        UsageError: An argument has the wrong type, or a key cannot be read.
        MissingLibraryError: The URL or the keys need a package that is not installed.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        job_id: str,
        party: Party,
        *,
        session: Session | None = None,
        sign_with: SignWith = None,
        peers: Mapping[Party, SignedBy] | None = None,
        encrypt_to: Mapping[Party, EncryptTo] | None = None,
        decrypt_with: DecryptWith = None,
        trusted: Trusted = (),
        storage_options: StorageOptions = None,
    ) -> None:
        if not isinstance(party, Party):
            raise UsageError(f"party={party!r} is not a party. Use one such as Party('guest', 1).")
        self._root = locate(url, storage_options)
        self._job_id, self._party = checked_text(job_id, "job_id"), party
        self._in_session = _loading_into(session)
        self._key, self._peers = private_key(sign_with), _checked_keys(peers, "peers", public_keys)
        self._audiences = _checked_keys(encrypt_to, "encrypt_to", audience)
        if self._key and self._peers is not None:
            self._peers.setdefault(party, (self._key.public,))
        self._trusted = listed(trusted)
        Trust(self._trusted)  # A malformed name is an error now, not after a long wait.
        self._receiver = receiving.Receiver(identities(decrypt_with))

    def remote(self, value: Any, name: str, tag: str, parties: Iterable[Party]) -> None:
        """Send a value to each of the parties.

        This returns when the message is stored, and you may then change the value. It does not
        wait for a reader.

        Args:
            value: Anything that `archiver.dump` accepts.
            name: What the value is, such as `"gradient"`. Any text.
            tag: Tells apart the messages that have one name, such as `"epoch-3"`. Any text.
            parties: The recipients.

        Raises:
            ConflictError: A recipient has not yet read this party's last message with that name
                and tag. Nothing is sent.
            UnpicklableError: The value cannot be saved.
            UsageError: An argument has the wrong type, or `encrypt_to` lacks a recipient.
            StorageError: The message could not be written. If some recipients did get it, the
                error names them.
        """
        name, tag = checked_text(name, "name"), checked_text(tag, "tag")
        recipients = dict.fromkeys(checked_parties(parties, "parties"))
        slots = [Slot(self._root, self._job_id, name, tag, self._party, to) for to in recipients]
        if slots:
            sending.send(value, {s: self._audience(s.recipient) for s in slots}, self._key)

    def _audience(self, recipient: Party) -> Audience | None:
        if self._audiences is not None and recipient not in self._audiences:
            raise UsageError(
                f"{self._root.url}: encrypt_to has no key for {recipient!r}, so nothing was sent. "
                "Add its public key."
            )
        return None if self._audiences is None else self._audiences[recipient]

    def get(
        self, name: str, tag: str, parties: Iterable[Party], timeout: float | None = None
    ) -> list[Any]:
        """Wait for a message from each party, and return their values in the same order.

        The messages are removed only when all have loaded. After an error they are still there.

        Args:
            name: The name that the senders gave to `remote`.
            tag: The tag that the senders gave to `remote`.
            parties: The senders.
            timeout: How many seconds to wait. None waits forever, and 0 checks once.

        Returns:
            A list with one value for each of `parties`.

        Raises:
            MessageTimeoutError: A message did not arrive in time. This is a `TimeoutError`.
            SignatureError: With `peers`, a message is not signed by its sender, or the sender
                has no key there.
            DecryptionError: A message is encrypted, and not to a key in `decrypt_with`.
            UntrustedError: A message needs a class or a function that `trusted` does not allow.
            CorruptArchiveError: A message is damaged, or was moved from another slot.
            UsageError: An argument has the wrong type.
            StorageError: The storage could not be read.
        """
        name, tag = checked_text(name, "name"), checked_text(tag, "tag")
        senders = checked_parties(parties, "parties")
        if timeout is not None and not (isinstance(timeout, Real) and timeout >= 0):
            raise UsageError(
                f"timeout={timeout!r} is not a number of seconds. "
                "Pass 0 or more, or None to wait forever."
            )
        keys = {
            Slot(self._root, self._job_id, name, tag, sender, self._party): self._keys_of(sender)
            for sender in senders
        }
        limit = math.inf if timeout is None else float(timeout)
        with self._in_session():
            taken = self._receiver.take(keys, limit, partial(Archive.load, trusted=self._trusted))
        values = {slot.sender: value for slot, value in zip(keys, taken)}
        return [values[sender] for sender in senders]

    def _keys_of(self, sender: Party) -> tuple[PublicKey, ...] | None:
        if self._peers is not None and sender not in self._peers:
            raise SignatureError(
                f"{self._root.url}: peers has no key for {sender!r}, so no message of that party "
                "could be accepted. Add its public key."
            )
        return None if self._peers is None else self._peers[sender]

    def destroy(self) -> None:
        """Remove this job's unread messages to this party.

        The unfinished files of senders that were killed are removed too. Other jobs, and messages
        to other parties, are left alone.

        Raises:
            StorageError: The messages could not be listed or removed.
        """
        receiving.clear(inbox(self._root, self._party), self._job_id)

    def __repr__(self) -> str:
        return f"Federation({self._root.url!r}, {self._job_id!r}, {self._party!r})"


def _loading_into(session: Any) -> Callable[[], AbstractContextManager[None]]:
    if session is None:
        return nullcontext
    from archiver.tables.session import Session, loading_into

    if not isinstance(session, Session):
        raise UsageError(f"session={session!r} is not a session. Use archiver.tables.Session.")
    return partial(loading_into, session)


def _checked_keys(
    given: Any, name: str, parse: Callable[[Any], _Keys | None]
) -> dict[Party, _Keys] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise UsageError(
            f"{name} must be a dict from parties to public keys, not a {type(given).__name__}."
        )
    checked = {}
    for party in checked_parties(list(given), f"the keys of {name}"):
        if (keys := parse(given[party])) is None:
            raise UsageError(f"{name} has None for {party!r}. Give its public key.")
        checked[party] = keys
    return checked
