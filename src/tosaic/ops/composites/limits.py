"""How large a composite may grow. Past this, a compile would only run out of time or memory."""

from tosaic.ir import unsupported

WORKING_ELEMENTS = 2**26
"""A table that a rewrite needs: positions to gather, a matrix, or every pair in a sort."""


def check_working(elements: int) -> None:
    if elements > WORKING_ELEMENTS:
        raise unsupported(
            f"rewriting this takes a table of {elements:,} elements, and the limit is "
            f"{WORKING_ELEMENTS:,}",
            "apply it to a smaller tensor, or outside the model",
        )
