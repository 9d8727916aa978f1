"""The exceptions that reading data can raise."""


class DataError(RuntimeError):
    """A batch could not be read.

    It is raised at the step it belongs to, after every earlier batch, with its cause chained.
    `next()` raises it again until `set_state` is called, and `get_state()` still gives the last
    good position.

    Example:
        >>> import dali_jax_sharding as djs
        >>> try:
        ...     next(djs.load({"x": [1, None]}, batch_size=2))
        ... except djs.DataError as error:
        ...     print(str(error).split(": ")[:2])
        ['epoch 0, step 0', 'cannot read sample 1']
    """


class StorageError(DataError):
    """The place that holds the data has failed, or the data has changed. It is never skipped."""


class MisfitError(DataError, ValueError):
    """A wrong argument that shows only once there is data, such as an axis that does not divide."""
