"""Layers and functions that are built from the semantic operators, for every importer to call.

Each is a function from nodes to nodes, and its operands already share one element type. A result
has the right elements in the right order, but may keep axes of size 1 or have its leading axes
merged, so an importer reshapes it to the shape that its own format gives.
"""
