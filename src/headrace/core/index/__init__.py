"""Where each message is, and in what state."""
