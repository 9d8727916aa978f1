"""Model state on the same mesh as the batches. Nothing here knows of the loader."""
