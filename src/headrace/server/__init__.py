"""The `headrace serve` process: its configuration, its listeners and its signals."""
