"""`tosaic export`"""

from argparse import Namespace

from tosaic.cli.result import Result
from tosaic.compiled import load


def main(options: Namespace) -> Result:
    program = load(options.program)
    written = [str(path) for file in options.files for path in program.export(file, options.format)]
    return Result("\n".join(f"Wrote {path}" for path in written), {"files": written})
