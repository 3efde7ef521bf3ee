"""What miniqueue's two protocols share: one outstanding message, held until it is answered for."""

from headrace.broker.api import Session
from headrace.broker.durable import Durable
from headrace.protocols.single_messages import Message, MessageStream
from headrace.wire.ids import Receipt
from headrace.wire.units import MAX_DURATION_MS, parse_count


class Subscriber:
    """miniqueue has no deadlines and no dead letters, so nothing here spends an attempt."""

    def __init__(self, session: Session, topic: str) -> None:
        self._session = session
        self._inbox = MessageStream(
            session, topic, prefetch=1, lease_ms=0, loss_spends_attempt=False
        )
        self._outstanding: list[Receipt] = []
        self.subscribed = self._inbox.subscribed

    async def next(self) -> Message:
        while True:
            [message] = await self._inbox.get()
            self._outstanding = await self._session.still_held([message.receipt])
            if self._outstanding:  # It may have been purged meanwhile.
                return message

    def ack(self) -> Durable[list[Receipt]]:
        return self._session.ack(self._outstanding)

    def give_back(
        self, delay_ms: int | None = None, to_back: bool = False
    ) -> Durable[list[Receipt]]:
        return self._session.release(self._outstanding, delay_ms, to_back)

    def check(self) -> None:
        """Raises if the subscription has ended, and so the last answer may have been in vain."""
        self._inbox.check()


def parse_seconds(argument: str) -> int:
    """The argument of DACK, in milliseconds."""
    what = "the argument of DACK, its delay in seconds,"
    return 1000 * parse_count(argument, what, high=MAX_DURATION_MS // 1000)
