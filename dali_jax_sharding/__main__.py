import sys

from dali_jax_sharding.cli import main

if __name__ == "__main__":
    sys.exit(main())
