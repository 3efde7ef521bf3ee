"""TLS between brokers. Each trusts the one certificate that the other has registered.

So a certificate need not name a broker's address, and no authority is involved.
"""

import hashlib
import ssl
from functools import cache
from pathlib import Path


def fingerprint_of(chain: Path) -> str:
    text = chain.read_text(errors="replace")
    leaf = text[text.index(ssl.PEM_HEADER) : text.index(ssl.PEM_FOOTER)] + ssl.PEM_FOOTER
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(leaf)).hexdigest()


@cache
def client_context() -> ssl.SSLContext:
    """It accepts anyone. Send nothing before `check`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def check(connection: ssl.SSLObject | None, fingerprint: str) -> None:
    shown = connection.getpeercert(binary_form=True) if connection else None
    if hashlib.sha256(shown or b"").hexdigest() != fingerprint:
        raise ConnectionError("its certificate is not the one in the member registry")
