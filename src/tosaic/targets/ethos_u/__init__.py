"""Ethos-U: its limits, costs and lowerings, Vela, and the command streams that Vela writes."""
