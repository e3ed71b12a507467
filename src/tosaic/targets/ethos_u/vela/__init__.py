"""Arm's Vela: running it, and avoiding the forms that it miscompiles."""
