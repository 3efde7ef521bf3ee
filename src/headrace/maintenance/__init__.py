"""Work on a data folder from outside the broker: verify, repair and backup."""
