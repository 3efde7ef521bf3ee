"""One shard's part in work that spans several."""
