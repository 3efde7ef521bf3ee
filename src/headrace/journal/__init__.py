"""The write-ahead journal: frames of blocks and records, and the stores that keep them.

It knows nothing of queues. An address is an offset into the endless sequence of frames, so it
stays the same however a store divides that sequence up.
"""
