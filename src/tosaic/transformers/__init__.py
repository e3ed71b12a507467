"""Stock models of Hugging Face's transformers, as programs that generate. It needs that extra."""

from tosaic.extras import import_extra

import_extra("transformers", "transformers")

from tosaic.transformers.compilation import compile  # noqa: E402
from tosaic.transformers.decoding import LanguageModel, load  # noqa: E402

__all__ = ["LanguageModel", "compile", "load"]
