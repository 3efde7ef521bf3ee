"""Each broker, through its usual Python client, in the fastest way that loses no message.

A contestant is a context manager for a new server with one empty queue. Of these methods, it has
those that suit it:

    publish(batches)       Publishes each list of bodies, and waits for its confirms.
    drain(count, batch)    Receives and acks so many, `batch` at a time. Returns the bodies.
    drain_pipelined(...)   The same, with each ack in the round trip of the next receive.
    work(count, prefetch)  The same as a worker that is handed one at a time.
    send(body)             Publishes one, and waits for its confirm.
    listen(acked_together) Yields lists of bodies as soon as they are here, and acks them later.
    left()                 How many are not yet acked.
"""
