import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.data.files import assert_holds, read, takes, write
from tosaic import InvalidInput, TosaicWarning
from tosaic.data import Preprocessing, Samples
from tosaic.data.framing import Framing

SIGNAL = np.random.default_rng(0).random((23, 2))


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("hop", [1, 3, 5, 9])
def test_windows_are_pytorchs_whatever_the_blocks(hop, pad):
    framing = Framing.of(*takes(1, 2, 5), 2, Preprocessing(hop=hop))
    for steps, block in product(range(5, 24), [1, 4, 30]):
        blocks = [SIGNAL[:0], *np.split(SIGNAL[:steps], range(block, steps, block))]
        windows = torch.tensor(np.pad(SIGNAL[:steps], [(0, 20), (0, 0)])).unfold(0, 5, hop)
        whole = len(torch.empty(steps).unfold(0, 5, hop))
        has_tail = max((whole - 1) * hop + 5, whole * hop) < steps
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            source = framing.source("a", steps, blocks.copy, pad)
        assert source.count == whole + (has_tail and pad)
        assert len(caught) == (has_tail and not pad)
        assert_holds(np.stack(list(source.read())), windows[: source.count])


@pytest.mark.parametrize("saved", [np.ascontiguousarray, np.asfortranarray])
@pytest.mark.parametrize("shape", [(1, 2, 5), (1, 5, 2), (5, 2), (1, 2, 1, 5)])
def test_a_long_array_is_cut_only_when_asked(shape, saved):
    path, windows = write("a.npy", saved(SIGNAL[:22])), torch.tensor(SIGNAL[:22]).unfold(0, 5, 4)
    with pytest.warns(TosaicWarning, match="last whole window"):
        (actual,) = read(path, takes(*shape), hop=4)
    assert_holds(actual, windows if shape[-1] == 5 else windows.mT)
    with pytest.raises(InvalidInput, match=r"--hop 5|batches of 5"):
        read(path, takes(*shape))


def test_recordings_stand_apart_and_other_files_run_on():
    for name, steps in {"1": 4, "2": 4, "3": 8, "4": 8, "5": 4}.items():
        write(f"d/{name}.npy", SIGNAL[:steps, 0])
    stream = Samples(Path("d"), takes(1, 4), Preprocessing(hop=4))
    assert "".join("|" if x is None else "x" for x in stream) == "xx|xx|xx|x"
