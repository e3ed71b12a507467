"""PyTorch's branches and loops, against their eager runs."""

# ruff: noqa: E501

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as map_rows

import tosaic
from tests.support import sqnr_db


class Looping(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x):
        return self.function(self.linear, x)


def scanned(layer, x, **options):
    def step(state, row):
        state = (layer(state) + row).tanh()
        return state, state * 2

    return scan(step, x.new_zeros(4), x, **options)


def counted(layer, x):
    return while_loop(
        lambda i, _: i < 3, lambda i, x: (i + 1, layer(x) * i + x), (torch.tensor(0), x)
    )


def counted_in_python(layer, x):
    def step(i, total):
        row = x.index_select(0, torch.full((1,), i))
        return i + 1, layer(total) + row

    return while_loop(lambda i, _: i < 4, step, (0, x.new_zeros(1, 4)))[1]


def branch_in_loop(layer, x):
    def step(i, x):
        return i + 1, torch.cond(i == 1, lambda x: layer(x), torch.sin, (x,))

    return while_loop(lambda i, _: i < 3, step, (torch.tensor(0), x))[1]


CASES = {
    "cond": lambda f, x: torch.cond(x[0, 0] > 0, lambda x: (f(x), -x), lambda x: (x * 2, x + 1), (x,)),
    "scan": scanned,
    "scan backwards along an axis": lambda f, x: scanned(f, x.T, dim=1, reverse=True),
    "while_loop": counted,
    "while_loop with an int": counted_in_python,
    "branch in a loop": branch_in_loop,
    "map": lambda f, x: map_rows(lambda row: f(row).cos(), x),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_matches_pytorch(name):
    torch.manual_seed(0)
    model, x = Looping(CASES[name]).eval(), torch.randn(5, 4)
    program = tosaic.compile(model, (torch.ones(5, 4),), target="TOSA-1.0+FP")
    with torch.compiler.set_stance("force_eager"):
        for given in (x, -x):
            assert sqnr_db(model(given), program.run(given)) > 100
