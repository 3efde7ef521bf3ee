"""Benchmarks. Every speed is a ratio to a peer, measured in the same run."""
