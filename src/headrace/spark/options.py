"""Parsing the options that a user gives the data source."""

import json
from collections.abc import Mapping

from headrace.client.broker_url import BrokerUrl
from headrace.errors import InvalidArgument
from headrace.name_matching import suggestion
from headrace.wire.units import parse_count, parse_size

_SPARKS_OWN = {"checkpointlocation", "queryname"}


class Options:
    """The options of one read or write. Any letter case is fine, and a wrong name is an error."""

    def __init__(self, given: Mapping[str, str], *known: str) -> None:
        self._given = {name.lower(): value for name, value in given.items()}
        known = ("url", *known)
        for name in self._given.keys() - {each.lower() for each in known} - _SPARKS_OWN:
            raise InvalidArgument(f"unknown option {name!r}; {suggestion(name, known)}")
        self.url = BrokerUrl.parse(self.text("url")).url_with_key

    def text(self, name: str) -> str | None:
        return self._given.get(name.lower())

    def count(self, name: str) -> int | None:
        text = self.text(name)
        return None if text is None else parse_count(text, f"the option {name}", low=1)

    def size(self, name: str) -> int | None:
        text = self.text(name)
        try:
            return None if text is None else parse_size(text)
        except InvalidArgument as error:
            raise InvalidArgument(f"the option {name}: {error}") from None

    def queues(self) -> list[str]:
        """From `queue`, or from `queues`: names between commas, or a JSON list of them."""
        one, several = self.text("queue"), self.text("queues")
        if (one is None) == (several is None):
            raise InvalidArgument('name what to read with .option("queue", ...) or "queues"')
        if several is None:
            return [one or ""]
        try:
            names = json.loads(several) if several.startswith("[") else several.split(",")
        except ValueError as error:
            raise InvalidArgument(f"the option queues is not a JSON list: {error}") from None
        return list(dict.fromkeys(str(name).strip() for name in names))
