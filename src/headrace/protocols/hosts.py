"""What a protocol is given. These are only types, so that one broker imports no cluster code."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from headrace.broker.broker import Broker
    from headrace.broker.session import Session
    from headrace.cluster.member import Member
    from headrace.cluster.session import ClusterSession

AnyBroker: TypeAlias = "Broker | Member"
AnySession: TypeAlias = "Session | ClusterSession"
