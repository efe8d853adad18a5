"""Opening a page channel: each end proves the cluster secret without sending it."""

import hashlib
import hmac
import secrets
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

from latentserve.errors import TransferError
from latentserve.kvtransfer.channel import Channel
from latentserve.kvtransfer.frames import VERSION, Choice, Hello, Proof, Refused, Welcome

Expected = TypeVar("Expected")


@dataclass(frozen=True)
class Credentials:
    secret: str = field(repr=False)
    fingerprint: str

    def mac(self, role: bytes, hello: Hello, nonce: bytes) -> bytes:
        return hmac.digest(self.secret.encode(), role + hello.nonce + nonce, "sha256")

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(self.fingerprint.encode()).digest()


def admit(channel: Channel, credentials: Credentials, sender: bytes, export: bytes) -> Choice:
    """The sender's half."""
    hello = Hello(VERSION, secrets.token_bytes(16))
    channel.send(hello)
    proof = _expect(channel, Proof)
    if not hmac.compare_digest(proof.mac, credentials.mac(b"receiver", hello, proof.nonce)):
        _refuse(channel, "the cluster secrets differ; give every service the same one")
    if proof.fingerprint != credentials.digest:
        _refuse(channel, "the fingerprints differ; `latentserve status` says in what")
    channel.send(Welcome(credentials.mac(b"sender", hello, proof.nonce), sender, export))
    return _expect(channel, Choice)


def enter(channel: Channel, credentials: Credentials, sender: bytes) -> bytes:
    """The receiver's half, up to its `Choice`. Returns what the sender exports."""
    hello = _expect(channel, Hello)
    if hello.version != VERSION:
        raise TransferError(f"the peer speaks version {hello.version}, not {VERSION}; run one release")
    nonce = secrets.token_bytes(16)
    channel.send(Proof(nonce, credentials.mac(b"receiver", hello, nonce), credentials.digest))
    welcome = _expect(channel, Welcome)
    if not hmac.compare_digest(welcome.mac, credentials.mac(b"sender", hello, nonce)):
        raise TransferError("the peer did not prove the cluster secret")
    if welcome.sender != sender:
        raise TransferError("another worker now has that address")
    return welcome.export


def _expect(channel: Channel, kind: type[Expected]) -> Expected:
    message = channel.read()
    if isinstance(message, Refused):
        raise TransferError(f"the peer refused: {message.reason[:200].decode(errors='replace')!r}")
    if not isinstance(message, kind):
        raise TransferError(f"{type(message).__name__} came in place of {kind.__name__}")
    return message


def _refuse(channel: Channel, reason: str) -> NoReturn:
    channel.send(Refused(reason.encode()))
    raise TransferError(reason)
