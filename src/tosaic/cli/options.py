"""Flags that several commands share, as the objects that the library takes."""

from argparse import Namespace

from tosaic.cli.data import Pixels
from tosaic.errors import InvalidInput
from tosaic.targets import EthosU, Target, resolve_target


def chosen_target(options: Namespace) -> Target:
    target = resolve_target(options.target, options.precision)
    system = {name: getattr(options, name) for name in ("system_config", "memory_mode", "config")}
    if isinstance(target, EthosU):
        return EthosU(target.name, **system)
    if any(system.values()):
        raise InvalidInput(
            f"--config, --system-config and --memory-mode are Vela's, which {target} does not use",
            "leave them out, or choose an Ethos-U target",
        )
    return target


def chosen_pixels(options: Namespace) -> Pixels:
    return Pixels(options.resize, options.pixel_max, options.mean, options.std)
