"""The commands that a connection has queued since MULTI."""

from headrace.errors import TooLarge

_BYTES_PER_WORD = 64  # Beyond its content, so that empty ones are not free.


class Transaction:
    """Once a command has been refused, it keeps none, since EXEC will run none."""

    def __init__(self, max_bytes: int) -> None:
        self.commands: list[list[bytes]] = []
        self.size_bytes = 0
        self.is_aborted = False
        self._max_bytes = max_bytes

    def add(self, words: list[bytes]) -> None:
        if self.is_aborted:
            return
        self.size_bytes += sum(map(len, words)) + _BYTES_PER_WORD * len(words)
        if self.size_bytes > self._max_bytes:
            raise TooLarge(
                f"the transaction is over the limit of {self._max_bytes:,} bytes (max_request); "
                "send fewer commands in each, or pipeline them without MULTI"
            )
        self.commands.append(words)

    def abort(self) -> None:
        self.commands, self.size_bytes, self.is_aborted = [], 0, True
