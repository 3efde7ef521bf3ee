"""The journal in PostgreSQL. Only a cluster imports this, so only a cluster needs psycopg."""

from importlib.util import find_spec

from headrace.errors import InvalidArgument

if find_spec("psycopg") is None:
    raise InvalidArgument("a store in PostgreSQL needs an extra: pip install 'headrace[cluster]'")
