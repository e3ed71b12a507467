"""The most accurate plan that fits the memory budgets, and is no slower for more effort."""

import math
from dataclasses import replace
from functools import cache

from tosaic.driver.trials import Choice, Trials, first_passing
from tosaic.quantize import Plan, Planner

_THRIFTS_DB = (0, -3, -6, -12, -24)


def plan_within_budgets(trials: Trials) -> Choice:
    """If nothing fits, this is the leanest plan, so that the failure names the least that would."""
    options, estimate = trials.options, cache(trials.estimate)
    planner, settings = Planner(trials.statistics, options.target), options.settings
    usual = planner.plan(settings)
    if options.effort == "max":
        thorough = Planner(trials.statistics, options.target, thorough=True)
        careful = thorough.plan(settings)
        before, after = (
            estimate(plan) if options.target.family else None for plan in (usual, careful)
        )
        if not before or (after and after.cycles <= before.cycles):
            planner, usual = thorough, careful

    plan = usual
    if options.sram and usual.widened:
        lean = planner.plan(sparing := replace(settings, spare_sram=True))
        wide, narrow = estimate(usual), estimate(lean)
        if not wide or (narrow and narrow.cycles < wide.cycles and _loss_db(usual, lean) < 1):
            plan, settings = lean, sparing
    if budget := options.flash:
        plans: dict[float, Plan] = {0: plan}

        def fits(care_db: float) -> bool:
            if care_db not in plans:
                plans[care_db] = planner.plan(replace(settings, care_db=care_db))
            npu = estimate(plans[care_db])
            return npu is None or npu.flash_bytes <= budget

        care_db = first_passing(fits, _THRIFTS_DB, "Fitting in flash")
        plan = plans[_THRIFTS_DB[-1] if care_db is None else care_db]

    if plan.recipe == usual.recipe:
        return Choice(plan)
    loss = _loss_db(usual, plan)
    message = f"fitting the memory budget took fewer bits, which costs about {loss:.1f} dB of SQNR"
    return (
        Choice(plan, (), (message,))
        if loss >= 1
        else Choice(plan, ("Fitting the memory budget took fewer bits, and under 1 dB.",))
    )


def _loss_db(before: Plan, after: Plan) -> float:
    return 10 * math.log10((after.total_noise + 1e-30) / (before.total_noise + 1e-30))
