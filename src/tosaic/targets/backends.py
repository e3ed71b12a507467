"""Each target's back end."""

from tosaic.targets.backend import Backend
from tosaic.targets.ethos_u.backend import EthosUBackend
from tosaic.targets.ethos_u.system import EthosU
from tosaic.targets.target import Target


def backend_for(target: Target) -> Backend:
    return EthosUBackend(target) if isinstance(target, EthosU) else Backend(target)
