"""What a model can be compiled for. Importing this does not import torch."""

from tosaic.targets.boards import Board
from tosaic.targets.ethos_u.system import EthosU
from tosaic.targets.names import all_targets, resolve_target
from tosaic.targets.target import Target

__all__ = ["Board", "EthosU", "Target", "all_targets", "resolve_target"]
