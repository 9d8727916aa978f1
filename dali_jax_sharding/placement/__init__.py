"""From blocks of rows to `jax.Array`s. Nothing here imports DALI."""
