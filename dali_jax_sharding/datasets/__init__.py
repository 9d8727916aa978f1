"""Datasets that can be read by index: the contract, file formats, sources in memory, and views."""
