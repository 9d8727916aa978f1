"""The iterator that users hold, the stream of batches behind it, and the prefetch thread."""
