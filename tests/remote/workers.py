"""What each process runs in the test that counts a job's bytes."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dali_jax_sharding as djs
from tests.distributed.workers import main


def epochs(url, index_dir):
    """The first 1, 2 and 4 processes each read an epoch. The query tells the server which it is."""
    ids = {}
    for count in (4, 2, 1):
        if jax.process_index() < count:
            shards = djs.WebDataset(f"{url}?job={count}", index_dir=index_dir)
            sharding = NamedSharding(Mesh(np.array(jax.devices()[:count]), ("data",)), P("data"))
            options = {"shuffle": djs.runs(16), "collate": {"bin": djs.pad_to(700)}}
            # Two readers run at most four batches, 3.6% of this small dataset, into the next epoch.
            options.update(batch_size=32, sharding=sharding, readers=2, prefetch=0)
            with djs.load(shards, **options) as batches:
                ids[count] = [i for b in batches for i in b["cls"].addressable_data(0).tolist()]
    return ids


if __name__ == "__main__":
    main(globals())
