"""Translators for the clients of four other brokers."""
