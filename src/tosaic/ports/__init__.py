"""How the device stores a model's inputs, outputs and state."""
