"""The benchmark suite. `make bench` runs it; docs/performance.md has the method."""
