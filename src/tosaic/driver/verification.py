"""The last check: the target's own form of each function must compute what its TOSA does."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tosaic.driver.candidate import Candidate
from tosaic.driver.validation import Example
from tosaic.progress import track
from tosaic.targets.built import Built
from tosaic.tosa import simulate


def verify_and_link(candidate: Candidate, built: Mapping[str, Built]) -> dict[str, Built]:
    backend = candidate.context.backend

    def verified(functions: Mapping[str, Built]) -> dict[str, Built]:
        if not candidate.context.options.verify:
            note = "The result was not verified, since verify=False."
            return {name: replace(x, notes=(note,)) for name, x in functions.items()}
        if not any(x.npu for x in functions.values()):
            note = f"{backend.target} has no command stream to verify."
            return {name: replace(x, notes=(note,)) for name, x in functions.items()}
        return {
            name: backend.verify(x, *_example(candidate, name, x))
            for name, x in track(functions.items(), "Verifying")
        }

    checked = verified(built)
    return verified(backend.link(checked)) if len(checked) > 1 else checked


def _example(candidate: Candidate, function: str, built: Built) -> Example:
    """A sample that accuracy was measured on or, without data, noise."""
    if example := candidate.accuracy.examples.get(function):
        return example
    signature = candidate.context.boundary.signature(function, built.graph)
    random, initial = np.random.default_rng(0), {x.name: x.initial for x in candidate.state}
    inputs = [port.test_value(random) for port in signature.inputs]
    inputs += [initial[slot] for slot in signature.reads]
    return inputs, simulate(built.graph, inputs)
