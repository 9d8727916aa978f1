"""Datasets over objects that a user already has, such as a dict of arrays or an Arrow table."""
