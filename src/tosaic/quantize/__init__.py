"""Post-training quantisation: measure the float graph, decide a recipe, and apply it."""

from tosaic.quantize.diagnosis import Diagnosis, Finding, diagnose
from tosaic.quantize.given import apply_given_scales
from tosaic.quantize.given_weights import arrives_quantised, keep_weight_scales
from tosaic.quantize.planning import plan
from tosaic.quantize.recipe import Recipe, apply
from tosaic.quantize.settings import Settings
from tosaic.quantize.statistics import Statistics, calibrate

__all__ = [
    "Diagnosis",
    "Finding",
    "Recipe",
    "Settings",
    "Statistics",
    "apply",
    "apply_given_scales",
    "arrives_quantised",
    "calibrate",
    "diagnose",
    "keep_weight_scales",
    "plan",
]
