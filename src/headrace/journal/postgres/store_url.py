"""Reading a store's URL. No error or description repeats what may be a password."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from headrace.errors import InvalidArgument


def parse(url: str) -> dict[str, Any]:
    """Its parameters, by libpq's names."""
    try:
        given = conninfo_to_dict(url)
    except (psycopg.Error, ValueError) as error:  # Its text may quote the password.
        if unknown := re.match(r'invalid URI query parameter: "(\w+)"', str(error)):
            raise InvalidArgument(
                f"the store's URL has the parameter {unknown[1]}, which PostgreSQL does not know"
            ) from None
        raise InvalidArgument(
            "the store's URL is malformed; write it like postgresql://user@host:5432/database, "
            "with any special characters percent-encoded"
        ) from None
    # Either character ends the password early, and leaves the rest of it in a later part.
    if "@" in str(given.get("host")):
        raise InvalidArgument("the store's URL has an @ in its password; write that as %40")
    if re.search("@.*/", str(given.get("dbname"))):
        raise InvalidArgument(
            "the store's URL has a / in its password; write that as %2F, and any @ as %40"
        )
    return given


def location_of(given: dict[str, Any]) -> str:
    """The host, port and database. Variables such as PGHOST give what the URL leaves out."""
    defaults = psycopg.pq.Conninfo.get_defaults()
    used = {each.keyword.decode(): (each.val or b"").decode() for each in defaults} | given
    return f"{used['host']}:{used['port']}/{used['dbname']}"
