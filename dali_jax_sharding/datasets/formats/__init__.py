"""Datasets that read one kind of file or folder."""
