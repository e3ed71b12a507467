"""`tosaic compare`"""

from argparse import Namespace

from tosaic.cli.result import Result
from tosaic.questions import compare


def main(options: Namespace) -> Result:
    comparison = compare(options.before, options.after)
    return Result(str(comparison), comparison.as_dict())
