"""Sorts and searches."""

from tosaic.importers.torch.table import define
from tosaic.ops.composites import ordering

define({
    "sort": lambda x, dim, descending, **_: ordering.ranked(x, dim, descending, slice(None)),
    "topk": lambda x, k, dim, largest, **_: ordering.topk(x, k, dim, largest),
    "max.dim": lambda x, dim: ordering.topk(x, 1, dim, largest=True),
    "min.dim": lambda x, dim: ordering.topk(x, 1, dim, largest=False),
    "kthvalue": ordering.kth_value,
    "median": ordering.median,
    "searchsorted": lambda edges, self, right, side=None: (
        ordering.search(edges, self, right or side == "right")
    ),
    "bucketize": lambda x, boundaries, right, **_: ordering.search(boundaries, x, right),
    "isin.Tensor_Tensor": lambda x, test_elements, invert, **_: (
        ordering.is_among(x, test_elements, invert)
    ),
})  # fmt: skip
