"""Graph-wide rewrites, and the order in which they run."""

from collections.abc import Mapping
from dataclasses import replace

from tosaic.ir import Graph, rewrite_graph, verify
from tosaic.ops import SemanticOp, Where
from tosaic.passes import algebra, attention, legalize, linear
from tosaic.passes.accumulators import widen_accumulators
from tosaic.passes.layout import Arranged, arrange, arrange_ports
from tosaic.passes.lower import lower
from tosaic.passes.prune import prune
from tosaic.passes.tables import fuse_tables
from tosaic.targets import Target
from tosaic.targets.ethos_u import transposes
from tosaic.targets.ethos_u.tiling import tile_channels

__all__ = ["Arranged", "lower", "optimize", "tile_channels"]

_FUSION = (*algebra.RULES, *linear.RULES)


def optimize(
    graph: Graph,
    target: Target,
    channels_last: bool,
    state_count: int = 0,
    input_orders: Mapping[int, tuple[int, ...]] | None = None,
) -> Arranged:
    """The float graph that is calibrated and lowered: every node in it lowers for the target."""
    graph = rewrite_graph(widen_accumulators(graph, state_count), algebra.RULES)
    if not target.floating:
        graph = rewrite_graph(graph, [attention.recognise_mask, attention.normalise_after_product])
    graph = rewrite_graph(graph, [attention.expand_softmax.given(target.floating), *algebra.RULES])
    arranged = arrange_ports(prune(graph), channels_last, state_count, input_orders)
    graph = rewrite_graph(arranged.graph, _FUSION)
    graph = arrange(rewrite_graph(graph, legalize.rules(target)))
    graph = rewrite_graph(graph, [*_FUSION, *transposes.rules(target)])
    if not target.floating:
        graph = fuse_tables(graph)
        if any(isinstance(node.op, Where) for node in graph.nodes):
            graph = fuse_tables(rewrite_graph(graph, [legalize.select_by_arithmetic, *_FUSION]))
        graph = rewrite_graph(graph, linear.SPLITS)
    return replace(arranged, graph=verify(graph, SemanticOp, "optimisation"))
