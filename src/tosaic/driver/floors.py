"""The search for the cheapest plan that meets an accuracy floor."""

import math
from dataclasses import dataclass, replace

from tosaic.driver.measurement import Reference, decibels
from tosaic.driver.trials import Choice, Trials, first_passing
from tosaic.errors import GoalNotMet, InvalidInput
from tosaic.ops import Lowering
from tosaic.passes import lower
from tosaic.program import Program
from tosaic.quantize import Plan, Planner
from tosaic.report import Report
from tosaic.tosa import serialize

_CARES_DB = (0, 3, 6, 12, 24, 48, 96)
_JUDGED_SAMPLES = 16
_MARGINS_DB = (0.5, 2.0)
"""New samples differ, so a floor must be cleared by the spread between samples, within these."""
_PORT_SHARE = 0.25
"""Ports keep their 8 bits unless they alone make this much of the noise that a floor allows."""


@dataclass(frozen=True)
class _Score:
    sqnr_db: float
    safe_db: float
    """What samples that it has not seen are likely to get."""
    metric: float


class FloorSearch:
    def __init__(self, trials: Trials) -> None:
        statistics, boundary, options = trials.statistics, trials.boundary, trials.options
        self._trials, self._options = trials, options
        self._floor_db = -math.inf if options.min_sqnr_db is None else options.min_sqnr_db
        self._min_metric = -math.inf if options.min_metric is None else options.min_metric
        # Weights are rounded to suit some samples, so others must judge the result.
        self._taught, judging = statistics.split()
        self._reference = Reference(boundary, judging[:_JUDGED_SAMPLES])
        self._scores: dict[str, tuple[_Score, Plan]] = {}

    def best(self) -> Choice:
        options = self._options
        thorough = options.effort == "max"
        planner = Planner(
            self._taught if thorough else self._trials.statistics, options.target, thorough
        )
        usual = planner.plan(options.settings)
        if self._clears(usual):
            return Choice(usual, (f"{self._goal()} is met without widening any layer.",))
        cautious = options.min_sqnr_db is not None  # A metric has its own data to judge clipping.
        planner = Planner(self._taught, options.target, thorough=True, cautious=cautious)
        ports_suffice = usual.port_noise <= _PORT_SHARE * 10 ** (-max(self._floor_db, 0) / 10)
        for widen_ports in (False, True) if ports_suffice else (True,):
            if plan := self._cheapest(planner, widen_ports):
                return Choice(plan, self._notes(usual, plan))
        score, plan = max(self._scores.values(), key=lambda pair: self._rank(pair[0]))
        if score.sqnr_db >= self._floor_db and score.metric >= self._min_metric:
            doubt = f"{self._goal()} is met only narrowly, and other samples may fall short"
            return Choice(plan, self._notes(usual, plan), (doubt,))
        raise self._shortfall(score)

    def _cheapest(self, planner: Planner, widen_ports: bool) -> Plan | None:
        plans: dict[float, Plan] = {}

        def clears(care_db: float) -> bool:
            settings = replace(self._options.settings, care_db=care_db, widen_ports=widen_ports)
            return self._clears(plans.setdefault(care_db, planner.plan(settings)))

        care_db = first_passing(clears, _CARES_DB, "Widening layers")
        return None if care_db is None else plans[care_db]

    def _rank(self, score: _Score) -> tuple[float, ...]:
        return min(score.metric, self._min_metric), score.sqnr_db

    def _clears(self, plan: Plan) -> bool:
        key = plan.recipe.to_json()
        if key not in self._scores:
            self._scores[key] = self._score(plan), plan
        score = self._scores[key][0]
        return score.safe_db >= self._floor_db and score.metric >= self._min_metric

    def _score(self, plan: Plan) -> _Score:
        target, metric = self._options.target, self._options.metric
        lowered = lower(self._trials.typed(plan), Lowering(target))
        signal, noise = self._reference.energies(lowered)
        ratios = decibels(signal.sum(0), noise.sum(0))
        spreads = decibels(signal.mean(0), noise).std(0, correction=0).nan_to_num(math.inf)
        safe = ratios - spreads.clamp(*_MARGINS_DB)
        measured = -math.inf
        if metric:
            signature = self._trials.boundary.signature(lowered)
            measured = _number(metric(Program(serialize(lowered), signature, target, Report())))
        return _Score(ratios.min().item(), safe.min().item(), measured)

    def _goal(self) -> str:
        floors = {"min_sqnr_db": self._options.min_sqnr_db, "min_metric": self._options.min_metric}
        return " with ".join(f"{name}={x:g}" for name, x in floors.items() if x is not None)

    def _notes(self, usual: Plan, plan: Plan) -> tuple[str, ...]:
        modules = {node.origin.module for node in plan.widened - usual.widened}
        before, after = map(self._trials.estimate, (usual, plan))
        note = f"To meet {self._goal()}, {len(modules)} of the modules were widened"
        note += ", and weights were rounded with more care."
        if before and after:
            note += f" That costs {after.cycles - before.cycles:+,} cycles on {before.cycles:,}."
        ports = "Some inputs or outputs have 16 bits, since 8 cannot meet the floor."
        return (note, ports) if plan.wide_ports > usual.wide_ports else (note,)

    def _shortfall(self, best: _Score) -> GoalNotMet:
        reached = f"{best.sqnr_db:.1f} dB"
        if self._options.metric:
            reached = f"a metric of {best.metric:g}, at {reached}"
        return GoalNotMet(
            f"no choice of precisions meets {self._goal()}: the best reaches {reached}",
            "lower the floor, give more calibration data, or drop overrides that hold layers back",
        )


def _number(result: object) -> float:
    try:
        value = float(result)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        cause = f"the metric gave a {type(result).__name__}, not a number"
        raise InvalidInput(cause, "return one number, in which more is better") from None
    return -math.inf if math.isnan(value) else value
