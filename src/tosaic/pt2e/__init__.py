"""Quantisation with torchao's PT2E flow, above all for quantisation-aware training."""

from tosaic.extras import import_extra

import_extra("torchao.quantization.pt2e", "qat")

from tosaic.pt2e.quantizer import Quantizer  # noqa: E402

__all__ = ["Quantizer"]
