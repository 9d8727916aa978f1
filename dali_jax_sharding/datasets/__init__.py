"""Datasets that can be read by index: folders, manifests, arrays and caches."""
