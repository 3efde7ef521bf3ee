"""Running an application's handlers on the messages of its queues.

A `Worker` (`worker`) holds one `handler` for each queue, and runs a `handler_pool` for each. A pool
has a subscription and a number of runners, which are threads for a plain handler and tasks for an
async one. A runner takes a message, makes one `attempt` at it, and hands the outcome to `settling`.
If the attempt fails, `failure_log` describes it for the log and for the nack.

No handler may harm another message. So handlers run on their own threads or on the worker's event
loop, while leases, timeouts and the drain belong to the client's background loop, which no handler
can block. Whichever side ends an attempt first settles its message.

Three modules deal with what a handler can still do to the process. `stuck_handlers` notices one
that blocks the event loop or never returns. `crash_suspects` runs a message alone if it may have
killed an earlier worker. `process` hears signals, and bounds the time that an exit takes.
"""
