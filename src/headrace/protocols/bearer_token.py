"""The `Authorization` header of HTTP, which gRPC has as metadata."""


def secret_of(authorization: bytes | None) -> bytes | None:
    """Another scheme is some proxy's business, and counts as no key."""
    scheme, _, secret = (authorization or b"").partition(b" ")
    return secret.strip() if scheme.lower() == b"bearer" else None
