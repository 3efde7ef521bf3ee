"""The files that a listener needs for TLS."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from headrace.errors import InvalidArgument


class TlsFiles(NamedTuple):
    """The paths of a listener's certificate and key, and of any authority for clients."""

    cert: Path
    key: Path
    client_ca: Path | None  # With this, every client must show a certificate that it signed.

    def context(self) -> ssl.SSLContext:
        """Also the check of these files: Granian and gRPC would not say what is wrong."""
        for path in filter(None, self):
            try:
                path.open().close()
            except OSError as error:
                raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            context.load_cert_chain(self.cert, self.key, self._refuse_password)
        except ssl.SSLError:
            raise InvalidArgument(
                f"{self.cert} and {self.key} are not a certificate and its key, in PEM form"
            ) from None
        if self.client_ca:
            context.verify_mode = ssl.CERT_REQUIRED
            try:
                context.load_verify_locations(self.client_ca)
            except ssl.SSLError:
                raise InvalidArgument(f"{self.client_ca} has no certificate in PEM form") from None
        return context

    def _refuse_password(self) -> NoReturn:
        raise InvalidArgument(f"{self.key} is encrypted; give a key without a passphrase")
