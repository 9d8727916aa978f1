"""Lazy datasets that are made of other datasets. A view copies no data."""
