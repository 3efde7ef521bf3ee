"""Formats that the broker and its clients share. Standard library only."""
