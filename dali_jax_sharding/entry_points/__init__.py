"""The functions that check a user's arguments and set an engine to work."""
