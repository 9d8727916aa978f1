"""Where blocks come from. DALI is imported here, and only once a pipeline is needed."""
