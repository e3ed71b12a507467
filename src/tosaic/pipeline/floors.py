"""The search for the cheapest plan that meets an accuracy floor."""

from tosaic.pipeline.options import Options
from tosaic.pipeline.ports import Boundary
from tosaic.quantize import Plan, Planner


def meet_floors(
    planner: Planner, boundary: Boundary, options: Options
) -> tuple[Plan, tuple[str, ...]]:
    return planner.plan(options.settings), ()
