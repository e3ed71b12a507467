"""Post-training quantisation: measure the float graph, decide a recipe, and apply it."""

from tosaic.quantize.diagnosis import Diagnosis, Finding, diagnose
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
    "calibrate",
    "diagnose",
    "plan",
]
