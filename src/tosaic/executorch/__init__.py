"""The names of ExecuTorch's Arm backend, so that a script moves over by changing its imports."""

from tosaic.extras import import_extra

import_extra("executorch.exir", "executorch")

from tosaic.executorch.partitioner import (  # noqa: E402
    EthosUCompileSpec,
    EthosUPartitioner,
    VgfCompileSpec,
    VgfPartitioner,
)
from tosaic.executorch.quantizer import (  # noqa: E402
    EthosUQuantizer,
    VgfQuantizer,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)

__all__ = [
    "EthosUCompileSpec",
    "EthosUPartitioner",
    "EthosUQuantizer",
    "VgfCompileSpec",
    "VgfPartitioner",
    "VgfQuantizer",
    "get_symmetric_a16w8_quantization_config",
    "get_symmetric_quantization_config",
]
