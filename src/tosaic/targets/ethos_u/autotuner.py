"""The search among lowerings and Vela's options for the stream that best meets the goals."""

import math
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, get_args

from tosaic.errors import GoalNotMet
from tosaic.ir import Graph
from tosaic.progress import track
from tosaic.targets.backend import Goals
from tosaic.targets.built import Built
from tosaic.targets.ethos_u.context import Choice
from tosaic.targets.ethos_u.lowering import EthosULowering
from tosaic.targets.ethos_u.system import EthosU
from tosaic.targets.ethos_u.tiling import Tiler
from tosaic.targets.ethos_u.vela.compiler import DoesNotFit, NpuProgram, compile_for_npu
from tosaic.tosa import serialize

_RANKS_TRIED = 4
_SINGLE_TRIALS = 8
"""So many of the changes that promise most are also tried one by one."""
_WORKERS = 4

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


class Autotuner:
    """Asks Vela about lowerings. What it tries never depends on timing, so neither do the bytes."""

    def __init__(self, graph: Graph, npu: EthosU, goals: Goals) -> None:
        self._graph, self._tiled = graph, Tiler(graph, npu).cheapest(0.05)
        self._npu, self._goals = npu, goals
        self._state_in_sram = goals.state_bytes * (not npu.dedicated_sram)
        self._sram = (
            max(goals.sram - self._state_in_sram, 1) if goals.sram else npu.arena_cache_size
        )
        self._choices: dict[_Style, dict[Hashable, Choice]] = {}
        self._constants: dict[Hashable, Any] = {}
        self._results: list[_Result] = []

    def best(self) -> Built:
        # Given a limit, or asked for size, Vela works in stripes, which tiling would prevent.
        roomy = self._goals.optimize == "speed" and self._sram is None
        first = _Attempt(self._goals.optimize, self._sram, "tiled" if roomy else "whole")
        self._try([first])
        self._try(attempt for attempt in self._alternatives(first) if attempt != first)
        for attempt in self._fallbacks(first):
            if any(result.npu.sram_bytes <= (self._sram or 0) for result in self._results):
                break
            self._try([attempt])
        if not self._results:
            raise GoalNotMet("Vela finds no place for this model's tensors", "use a smaller input")
        if self._goals.effort == "max":
            self._tune()
        return self._winner().built

    def _alternatives(self, first: _Attempt) -> Iterator[_Attempt]:
        goals = self._goals
        styles: list[_Style] = [first.style] if self._tiled is self._graph else ["whole", "tiled"]
        if goals.sram or goals.dram or goals.optimize == "size":
            for style in (*styles, "striped"):
                yield replace(first, style=style)
                if goals.optimize == "speed":  # Asked for size, Vela is sometimes faster too.
                    yield _Attempt("size", None, style)
        elif goals.effort == "max":
            yield from (replace(first, style=style) for style in styles)

    def _fallbacks(self, first: _Attempt) -> Iterator[_Attempt]:
        """Vela plans to use all of its SRAM, and then sometimes fails to place what it planned."""
        if self._sram is None:
            return
        if not self._goals.sram:  # Then Vela's own defaults should take the TOSA file too.
            close = [key for key, c in self._choices[first.style].items() if c.regret(1) < 0.15]
            for keys in (
                (close[-len(close) // 2 :], close[::2], close[1::2], close) if close else ()
            ):
                yield replace(first, forced=dict.fromkeys(keys, 1))
        yield from (replace(first, sram=int(self._sram * share)) for share in (0.97, 0.85))
        if not self._goals.sram:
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
        for key, rank in leads[::-1][:_SINGLE_TRIALS]:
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
        striped = attempt.style == "striped"
        b = EthosULowering(
            npu=self._npu, forced=attempt.forced, striped=striped, constants=self._constants
        )
        lowered = b(self._tiled if attempt.style == "tiled" else self._graph)
        self._choices.setdefault(attempt.style, b.choices)
        tosa = serialize(lowered)
        vela = partial(
            compile_for_npu, target=self._npu, optimize=attempt.strategy, sram=attempt.sram
        )
        try:
            npu = vela(tosa)
        except DoesNotFit:
            return None
        return _Result(attempt, Built(lowered, tosa, npu, vela), npu)

    def _excess(self, result: _Result) -> float:
        """The largest ratio of a figure to its budget, or 1 if all are met."""
        npu, goals = result.npu, self._goals
        dram = (npu.scratch_bytes + goals.state_bytes) * self._npu.dedicated_sram
        used = npu.sram_bytes, dram, npu.flash_bytes, npu.seconds
        allowed = self._sram, goals.dram, goals.flash, goals.seconds
        return max(1, *(x / (most or math.inf) for x, most in zip(used, allowed, strict=True)))

    def _fits(self, result: _Result) -> bool:
        return self._excess(result) == 1

    def _rank(self, result: _Result) -> tuple[float, ...]:
        """Without a budget, speed is not worth any amount of memory."""
        npu, first = result.npu, self._results[0]
        if self._goals.optimize == "size":
            return self._excess(result), npu.sram_bytes, npu.cycles
        slower = self._fits(first) and npu.cycles > first.npu.cycles
        memory = 1 if self._goals.sram else (max(npu.sram_bytes, 1) * npu.flash_bytes) ** 0.25
        return self._excess(result), slower, npu.cycles * memory

    def _winner(self) -> _Result:
        return min(self._results, key=self._rank)
