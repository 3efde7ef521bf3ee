"""What a request may do, and which records it commits."""
