"""The iterator that users hold, the stream of batches behind it, and the prefetch thread.

A batch passes through `stream` (made from a feed's blocks), `prefetch` (queued), `consumer` (taken,
which moves the position) and `iterator` (the public members).
"""
