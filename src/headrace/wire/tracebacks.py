"""A nack's error may carry a traceback, after a line that holds only a form feed."""

MAX_CHARACTERS = 4096  # Of the error, and again of the traceback.
_SEPARATOR = "\n\f\n"
MAX_JOINED_CHARACTERS = 2 * MAX_CHARACTERS + len(_SEPARATOR)


def join(error: str, traceback: str) -> str:
    return error[:MAX_CHARACTERS].replace("\f", " ") + _SEPARATOR + traceback


def split(text: str) -> tuple[str, str]:
    """The error, and its traceback if it has one."""
    error, _, traceback = text.partition(_SEPARATOR)
    return error, traceback[:MAX_CHARACTERS]
