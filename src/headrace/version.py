"""The broker's version, looked up once."""

from importlib.metadata import version

VERSION = version("headrace")
