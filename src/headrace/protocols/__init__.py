"""Translators between wire protocols and the broker's `Session`. No queue rule lives here."""
