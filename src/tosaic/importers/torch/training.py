"""A model in training mode is compiled as in evaluation mode, with a warning where that matters."""

import warnings
from collections.abc import Mapping

from torch import nn
from torch.export import ExportedProgram

from tosaic.errors import TosaicWarning
from tosaic.ir import Origin, current_origin


def warn_if_training(training: object, origin: Origin | None = None) -> None:
    if training:
        warnings.warn(
            f"{origin or current_origin()} is in training mode, and was compiled as in evaluation "
            "mode; call model.eval() first, and pass training=self.training to F.dropout",
            TosaicWarning,
            stacklevel=1,
        )


def set_evaluation_mode(model: nn.Module) -> None:
    """Calls `eval()`, which a model may override: to merge low-rank weights, say."""
    if any(module.training for module in model.modules()):
        try:
            model.eval()
        except NotImplementedError:  # The module of an exported program has no modes.
            for module in model.modules():
                module.training = False


def warn_of_training_mode(
    model: nn.Module, programs: Mapping[str, ExportedProgram], results_differ: bool
) -> None:
    """Names the first module that drops values or keeps statistics, or else the model."""
    dropping = {
        next(reversed(call.meta["nn_module_stack"].values()))[0]
        for exported in programs.values()
        for call in exported.graph.nodes
        if "dropout" in str(call.target) and call.meta.get("nn_module_stack") and call.args[1]
    }
    for name, module in model.named_modules():
        rate = getattr(module, "dropout", 0)
        drops = name in dropping or (isinstance(rate, float) and rate > 0)
        if module.training and (drops or getattr(module, "track_running_stats", False)):
            warn_if_training(True, Origin(((name, type(module).__name__),)))
            return
    warn_if_training(results_differ, Origin((("", type(model).__name__),)))
