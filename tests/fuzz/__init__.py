"""Random PyTorch programs, and the checks that their compiled forms must pass."""
