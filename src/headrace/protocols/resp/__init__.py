"""The native protocol: RESP 2 and 3, with `HR.*` commands."""
