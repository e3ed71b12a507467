"""From a typed graph to TOSA and, for an NPU, to the command stream that best meets the goals."""

import math
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from tosaic.driver.built import Built
from tosaic.driver.options import Options
from tosaic.errors import GoalNotMet
from tosaic.ir import Graph, Origin
from tosaic.ops import Lowering
from tosaic.ops.lowering import Choice
from tosaic.passes import lower, tile_channels
from tosaic.progress import track
from tosaic.targets import EthosU
from tosaic.targets.ethos_u.vela.compiler import DoesNotFit, NpuProgram, compile_for_npu
from tosaic.tosa import serialize

_RANKS_TRIED = 4
_SECOND_THOUGHTS = 8
"""So many of the changes that promise most are also tried one by one."""
_WORKERS = 4
_LAYERS_NAMED = 3

_Style = Literal["whole", "tiled", "striped"]
"""Tensors are held whole, or groups of channels pass through several layers, or rows may."""


@dataclass(frozen=True)
class _Attempt:
    strategy: str
    sram: int | None
    """The limit that Vela is given."""
    style: _Style
    forced: Mapping[Hashable, int] = field(default_factory=dict)


@dataclass(frozen=True)
class _Result:
    attempt: _Attempt
    built: Built
    npu: NpuProgram


def build(graph: Graph, options: Options) -> Built:
    if isinstance(options.target, EthosU):
        return _Search(graph, options.target, options).best()
    lowered = lower(graph, Lowering(options.target))
    return Built(lowered, serialize(lowered), None)


class _Search:
    """Asks Vela about lowerings. What it tries never depends on timing, so neither do the bytes."""

    def __init__(self, graph: Graph, npu: EthosU, options: Options) -> None:
        self._graph, self._tiled = graph, tile_channels(graph)
        self._npu, self._options = npu, options
        self._sram = options.sram or npu.arena_cache_size
        self._choices: dict[_Style, dict[Hashable, Choice]] = {}
        self._shared: dict[Hashable, Any] = {}
        self._results: list[_Result] = []

    def best(self) -> Built:
        # Given a limit, or asked for size, Vela works in stripes, which tiling would prevent.
        roomy = self._options.optimize == "speed" and self._sram is None
        first = _Attempt(self._options.optimize, self._sram, "tiled" if roomy else "whole")
        self._try([first])
        self._try(attempt for attempt in self._rivals(first) if attempt != first)
        for attempt in self._ways_to_fit(first):
            if any(map(self._fits, self._results)):
                break
            self._try([attempt])
        if not self._results:
            raise GoalNotMet("Vela finds no place for this model's tensors", "use a smaller input")
        if self._options.effort == "max":
            self._tune()
        if not self._fits(winner := self._winner()):
            raise self._shortfall(winner)
        return winner.built

    def _rivals(self, first: _Attempt) -> Iterator[_Attempt]:
        options = self._options
        styles: list[_Style] = [first.style] if self._tiled is self._graph else ["whole", "tiled"]
        if options.sram or options.optimize == "size":
            for style in (*styles, "striped"):
                yield replace(first, style=style)
                if options.optimize == "speed":  # Asked for size, Vela is sometimes faster too.
                    yield _Attempt("size", None, style)
        elif options.effort == "max":
            yield from (replace(first, style=style) for style in styles)

    def _ways_to_fit(self, first: _Attempt) -> Iterator[_Attempt]:
        """Vela fills its SRAM to the brim, and then sometimes fails to place what it planned."""
        if self._sram is None:
            return
        if not self._options.sram:  # Then Vela's own defaults should take the TOSA file too.
            close = [key for key, c in self._choices[first.style].items() if c.regret(1) < 0.15]
            for keys in (
                (close[-len(close) // 2 :], close[::2], close[1::2], close) if close else ()
            ):
                yield replace(first, forced=dict.fromkeys(keys, 1))
        yield from (replace(first, sram=int(self._sram * share)) for share in (0.97, 0.85))
        if not self._options.sram:
            yield from (_Attempt("size", None, style) for style in get_args(_Style))

    def _tune(self) -> None:
        """One run tries every choice's next option at once, since Vela reports on each layer."""
        start = self._winner()
        choices = self._choices[start.attempt.style]
        most = max((len(choice.cycles) for choice in choices.values()), default=0)
        sweeps = [
            {key: rank for key, choice in choices.items() if rank < len(choice.cycles)}
            for rank in range(1, min(most, _RANKS_TRIED + 1))
        ]
        before, gains = start.built.totals("cycles"), {}
        for result in self._try(replace(start.attempt, forced=forced) for forced in sweeps):
            after = result.built.totals("cycles")
            for key, rank in result.attempt.forced.items():
                gains[key, rank] = sum(before[o] - after[o] for o in choices[key].origins)
        # Neighbours gain and lose too, so these are only leads. A key's best rank comes last.
        leads = sorted((lead for lead in gains if gains[lead] > 0), key=gains.__getitem__)
        self._try(
            [replace(start.attempt, forced={**start.attempt.forced, **dict(leads)})] * bool(leads)
        )

        base = self._winner()
        forced, changes = base.attempt.forced, []
        for key, rank in leads[::-1][:_SECOND_THOUGHTS]:
            changes.append({key: 0 if forced.get(key) == rank else rank})
        tried = self._try(replace(base.attempt, forced={**forced, **one}) for one in changes)
        better = [r for r in tried if self._rank(r) < self._rank(base)]
        together = {
            key: rank
            for result in sorted(better, key=self._rank, reverse=True)
            for key, rank in result.attempt.forced.items()
            if rank != forced.get(key)
        }
        self._try([replace(base.attempt, forced={**forced, **together})] * (len(better) > 1))

    def _try(self, attempts: Iterable[_Attempt]) -> list[_Result]:
        attempts = list(attempts)
        if len(attempts) < 2:  # On this thread, an interrupt stops Vela at once.
            found = [self._ask_vela(attempt) for attempt in track(attempts, "Scheduling")]
        else:
            pool = ThreadPoolExecutor(min(_WORKERS, os.cpu_count() or 1))
            try:
                jobs = [pool.submit(self._ask_vela, attempt) for attempt in attempts]
                found = [job.result() for job in track(jobs, "Asking Vela")]
            finally:
                pool.shutdown(cancel_futures=True)
        results = [result for result in found if result]
        self._results += results
        return results

    def _ask_vela(self, attempt: _Attempt) -> _Result | None:
        b = Lowering(self._npu, attempt.forced, attempt.style == "striped", shared=self._shared)
        lowered = lower(self._tiled if attempt.style == "tiled" else self._graph, b)
        self._choices.setdefault(attempt.style, b.offered)
        tosa = serialize(lowered)
        try:
            npu = compile_for_npu(tosa, self._npu, optimize=attempt.strategy, sram=attempt.sram)
        except DoesNotFit:
            return None
        return _Result(attempt, Built(lowered, tosa, npu), npu)

    def _excess(self, result: _Result) -> float:
        sram = result.npu.sram_bytes / (self._sram or math.inf)
        return max(sram, result.npu.flash_bytes / (self._options.flash or math.inf), 1)

    def _fits(self, result: _Result) -> bool:
        return self._excess(result) == 1

    def _rank(self, result: _Result) -> tuple[float, ...]:
        """Without a budget, speed is not worth any amount of memory."""
        npu, first = result.npu, self._results[0]
        if self._options.optimize == "size":
            return self._excess(result), npu.sram_bytes, npu.cycles
        slower = self._fits(first) and npu.cycles > first.npu.cycles
        memory = 1 if self._options.sram else (max(npu.sram_bytes, 1) * npu.flash_bytes) ** 0.25
        return self._excess(result), slower, npu.cycles * memory

    def _winner(self) -> _Result:
        return min(self._results, key=self._rank)

    def _shortfall(self, nearest: _Result) -> GoalNotMet:
        def named(sizes: Mapping[Origin, int]) -> str:
            by_name = {
                str(origin): sizes[origin] for origin in sorted(sizes, key=sizes.__getitem__)
            }
            largest = sorted(by_name, key=by_name.__getitem__, reverse=True)[:_LAYERS_NAMED]
            return ", ".join(f"{name} ({by_name[name]:,})" for name in largest)

        if (least := min(r.npu.flash_bytes for r in self._results)) > (
            self._options.flash or least
        ):
            heaviest = named(nearest.built.totals("weight_bytes"))
            return GoalNotMet(
                f"the program needs {least:,} bytes of flash, and {self._options.flash:,} are "
                f"allowed. The largest weights are in {heaviest}",
                f"allow flash={least}, or make those layers smaller",
            )
        least = nearest.npu.sram_bytes
        layers = sorted(nearest.built.costs(), key=lambda pair: pair[1].sram_bytes)
        return GoalNotMet(
            f"the program needs {least:,} bytes of SRAM, and {self._sram:,} are allowed. "
            f"The peak is at {named({origin: layer.sram_bytes for origin, layer in layers})}",
            f"allow sram={least}, or make those layers' tensors smaller, as with a smaller input",
        )
