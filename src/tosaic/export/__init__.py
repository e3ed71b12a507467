"""The files that firmware loads."""
