"""Targets by name."""

from tosaic.choices import choose
from tosaic.errors import InvalidInput
from tosaic.targets.ethos_u.system import USUAL_SYSTEMS, EthosU
from tosaic.targets.target import Target

_NAMES = (*USUAL_SYSTEMS, "TOSA-1.0+INT", "TOSA-1.0+FP", "vgf")


def resolve_target(target: str | Target, precision: str | None = None) -> Target:
    """The target that a name stands for. VGF has both profiles, so `precision` picks one."""
    if isinstance(target, Target):
        if target.name != "vgf" or precision is None:
            return target
        target = target.name
    if not isinstance(target, str):
        raise InvalidInput(
            f"a target is a name or a tosaic.EthosU, not {target!r}",
            'pass target="ethos-u55-128", say; `tosaic targets` lists the names',
        )
    name = choose("target", target, _NAMES)
    if name in USUAL_SYSTEMS:
        return EthosU(name)
    return Target(name, floating=precision == "float32" if name == "vgf" else name.endswith("+FP"))


def all_targets() -> list[Target]:
    """Every named target, with its defaults."""
    return [resolve_target(name) for name in _NAMES]
