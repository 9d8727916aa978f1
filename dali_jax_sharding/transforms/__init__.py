"""The ready-made transforms: their arguments, the fields that they use, and the OpenCV way."""
