"""The certificate that all listeners show, and taking a renewed one without a restart."""

import asyncio
import ssl
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import structlog

from headrace.errors import InvalidArgument

log = structlog.get_logger()

_CHECK_SECONDS = 1


class TlsFiles(NamedTuple):
    """The paths of a listener's certificate and key, and of any authority for clients."""

    cert: Path
    key: Path
    client_ca: Path | None  # With this, every client must show a certificate that it signed.

    def context(self, alpn: Sequence[str] = ()) -> ssl.SSLContext:
        """Raises an error that says what is wrong with the files, which OpenSSL's would not."""
        self.read()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(alpn)
        try:
            context.load_cert_chain(self.cert, self.key, self._refuse_password)
        except OSError:
            raise InvalidArgument(
                f"{self.cert} and {self.key} are not a certificate and its key, in PEM form"
            ) from None
        if self.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self.client_ca)
            except OSError:
                raise InvalidArgument(f"{self.client_ca} has no certificate in PEM form") from None
        return context

    def read(self) -> list[bytes]:
        try:
            return [path.read_bytes() for path in filter(None, self)]
        except OSError as error:
            raise InvalidArgument(f"cannot read {error.filename}: {error.strerror}") from None

    def _refuse_password(self) -> NoReturn:
        raise InvalidArgument(f"{self.key} is encrypted; give a key without a passphrase")


class Certificates:
    """The contexts of all listeners, made afresh when the files change."""

    def __init__(self, files: TlsFiles) -> None:
        self._files = files
        self._content = files.read()
        self._contexts: dict[tuple[str, ...], ssl.SSLContext] = {}

    def for_protocols(self, *alpn: str) -> Callable[[], ssl.SSLContext]:
        """Returns a function that gives the latest context."""
        self._contexts[alpn] = self._contexts.get(alpn) or self._files.context(alpn)
        return partial(self._contexts.__getitem__, alpn)

    async def watch(self) -> NoReturn:
        """A renewal writes two files, so a problem is logged only if it is seen twice running."""
        problems: list[str] = []
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            try:
                await asyncio.to_thread(self._renew)
                problems.clear()
            except InvalidArgument as problem:
                problems = [*problems[-2:], str(problem)]
                if problems.count(str(problem)) == 2 and problems[-2] == str(problem):
                    log.warning("keeping the certificate that is in use", cause=str(problem))

    def _renew(self) -> None:
        if (content := self._files.read()) != self._content:
            self._contexts |= {alpn: self._files.context(alpn) for alpn in list(self._contexts)}
            self._content = content
            log.info("took a renewed certificate", path=str(self._files.cert))
