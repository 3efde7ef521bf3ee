"""Running an application's handlers on the messages of its queues."""
