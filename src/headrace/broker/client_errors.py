"""What a client is told when its request fails."""

import structlog

from headrace.errors import HeadraceError

log = structlog.get_logger()


def to_client_error(error: BaseException) -> HeadraceError:
    """A fault of the broker's own goes to its log, and not to the client."""
    if isinstance(error, HeadraceError):
        return error
    log.error("a request failed", exc_info=error)
    return HeadraceError("the request failed inside the broker; its log has the details")
