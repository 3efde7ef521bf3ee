"""Looking at queues without changing them."""
