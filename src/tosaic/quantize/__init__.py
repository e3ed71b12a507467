"""Post-training quantisation: measure the float graph, decide a recipe, and apply it.

calibrate → Statistics → Planner.plan → Recipe → apply → a typed graph
"""

from tosaic.quantize.application import Applied, apply
from tosaic.quantize.diagnosis import Diagnosis, Finding, diagnose
from tosaic.quantize.given import apply_given_scales
from tosaic.quantize.given_weights import arrives_quantised, keep_weight_scales
from tosaic.quantize.planning import Plan, Planner
from tosaic.quantize.recipe import Recipe
from tosaic.quantize.settings import Settings
from tosaic.quantize.statistics import Sample, Statistics, calibrate

__all__ = [
    "Applied",
    "Diagnosis",
    "Finding",
    "Plan",
    "Planner",
    "Recipe",
    "Sample",
    "Settings",
    "Statistics",
    "apply",
    "apply_given_scales",
    "arrives_quantised",
    "calibrate",
    "diagnose",
    "keep_weight_scales",
]
