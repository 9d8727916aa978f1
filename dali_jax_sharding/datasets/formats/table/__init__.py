"""`Table`. Only `dataset.py` and `request.py` can be imported without pyarrow."""
