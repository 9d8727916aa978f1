"""`Manifest`, and the guessing that finds a table in a text file as people save it."""
