"""The report: Vela's estimates and the quantiser's findings, by the user's own modules."""

from dataclasses import asdict, replace

from tosaic.driver.accuracy import Typed
from tosaic.driver.built import Built
from tosaic.driver.options import Options
from tosaic.ir import Origin
from tosaic.report import Layer, Report
from tosaic.targets import EthosU


def summarise(typed: Typed, built: Built, options: Options, sqnr_db: dict[str, float]) -> Report:
    diagnosis = typed.diagnosis
    precision = typed.recipe.precision if typed.recipe else options.precision
    layers: dict[str, Layer] = {}

    def layer_of(origin: Origin) -> Layer:
        return layers.setdefault(
            origin.module,
            Layer(origin.module, origin.module_type, origin.source, precision),
        )

    for node in typed.graph.nodes:
        if node.inputs:
            layer_of(node.origin)
    for origin, cost in built.costs():
        layer = layer_of(origin)
        layers[layer.module] = replace(
            layer,
            cycles=layer.cycles + cost.cycles,
            macs=layer.macs + cost.macs,
            sram_bytes=max(layer.sram_bytes, cost.sram_bytes),
            weight_bytes=layer.weight_bytes + cost.weight_bytes,
        )
    for module, finding in diagnosis.modules.items():
        layers[module] = replace(layers.get(module, Layer(module)), **asdict(finding))
    report = Report(
        target=options.target.name,
        precision=precision,
        sqnr_db=sqnr_db,
        layers=tuple(layers.values()),
        warnings=diagnosis.all_warnings(sqnr_db),
        notes=diagnosis.notes,
    )
    if not (built.npu and isinstance(options.target, EthosU)):
        return report
    return replace(
        report,
        cycles=built.npu.cycles,
        seconds=built.npu.seconds,
        macs=built.npu.macs,
        sram_bytes=built.npu.sram_bytes,
        flash_bytes=built.npu.flash_bytes,
        sram_limit=options.sram or options.target.arena_cache_size,
        flash_limit=options.flash,
    )
