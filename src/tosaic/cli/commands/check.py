"""`tosaic check`"""

from argparse import Namespace
from dataclasses import asdict

from tosaic import api
from tosaic.cli.options import chosen_target
from tosaic.cli.result import Exit, Result


def main(options: Namespace) -> Result:
    target = chosen_target(options)
    obstacles = api.check(options.model, target=target, precision=options.precision)
    data = {"target": target.name, "obstacles": [asdict(obstacle) for obstacle in obstacles]}
    if not obstacles:
        return Result(f"{options.model} has no obstacles on {target}", data)
    plural = "s" * (len(obstacles) > 1)
    total = f"{options.model} has {len(obstacles)} obstacle{plural} on {target}"
    return Result("\n\n".join([*map(str, obstacles), total]), data, Exit.UNSUPPORTED)
