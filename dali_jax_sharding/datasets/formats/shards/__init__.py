"""Datasets of shards: WebDataset tars and TFRecord files, and the index that both use."""
