"""`tosaic targets`"""

from argparse import Namespace

from tosaic.cli.result import Result
from tosaic.targets import EthosU, Target, all_targets, resolve_target


def main(options: Namespace) -> Result:
    lines, records = [f"{'Target':16}{'Precisions':22}Default system and memory mode"], []
    for target in all_targets():
        record: dict[str, object] = {"name": target.name, "precisions": _precisions(target)}
        system = ""
        if isinstance(target, EthosU):
            record |= {"system_config": target.system_config, "memory_mode": target.memory_mode}
            system = f"{target.system_config}, {target.memory_mode}"
        records.append(record)
        lines.append(f"{target.name:16}{', '.join(_precisions(target)):22}{system}".rstrip())
    return Result("\n".join(lines), {"targets": records})


def _precisions(target: Target) -> list[str]:
    return [
        precision
        for precision in ("int8", "int16", "float32")
        if resolve_target(target, precision).floating == (precision == "float32")
    ]
