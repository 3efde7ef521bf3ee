"""Drives the core over a journal. Protocols reach it through `Session` alone."""
