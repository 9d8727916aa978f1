"""Reads text files as people save them. `Manifest` and `Table` share this code."""
