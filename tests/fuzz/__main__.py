"""Checks a range of seeds, and prints each failure as a small script. See docs/testing.md."""

import argparse
import statistics
import sys
from collections import Counter

import torch

from tests.fuzz.applications import Scenario, Trial
from tests.fuzz.check import Fault, Subject, setups
from tests.fuzz.generate import generate
from tests.fuzz.shrink import shrink


def applications(seeds):
    faults, steady = Counter(), 0
    for seed in seeds:
        script, scenario = generate(seed), Scenario.of(seed)
        try:
            steady += Trial(script, scenario).check()
        except Fault as fault:
            faults[fault.kind] += 1
            print(f"\n# seed {seed}, {scenario}: {fault}\n{script}", flush=True)
    print(
        f"\n# {len(seeds)} applications, {steady} of them steady; faults: {dict(faults) or 'none'}"
    )
    return bool(faults)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="how many programs")
    parser.add_argument("--shrink", type=int, default=3, help="how many of each kind of fault")
    parser.add_argument("--only", default="", help="a part of the target's name, such as u55")
    parser.add_argument("--applications", action="store_true", help="set each in an application")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.applications:
        return applications(range(arguments.first, arguments.first + arguments.count))
    faults, compiles, widths = Counter(), Counter(), []
    for done, seed in enumerate(range(arguments.first, arguments.first + arguments.count), 1):
        subject = Subject(generate(seed))
        for setup in (x for x in setups(seed) if arguments.only in x.target):
            compiles.update(str(setup).split())
            try:
                widths += subject.check(setup)
            except Fault as error:
                script, fault = subject.script, error
                faults[fault.kind] += 1
                if faults[fault.kind] <= arguments.shrink:
                    script, fault = shrink(script, setup, fault)
                print(f"\n# seed {seed}, {setup}: {fault}\n{script}", flush=True)
        if done % 100 == 0:
            print(f"\n# {done} programs, {faults.total()} faults", flush=True)
    print(f"\n# {arguments.count} programs; compiles: {dict(sorted(compiles.items()))}")
    print(f"# median error bound: {statistics.median(widths or [0]):.2%} of the largest value")
    print(f"# faults: {dict(faults) or 'none'}")
    return bool(faults)


sys.exit(main())
