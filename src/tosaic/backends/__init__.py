"""Arm's own back ends, and the files that firmware loads."""
