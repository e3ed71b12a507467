import pytest

from tosaic.data import Preprocessing

EVERYTHING = Preprocessing((96, 128), 255.0, (0.485, 0.1), (1 / 3,), 16000, 160, ("Δx", "2-4"))


@pytest.mark.parametrize("preprocessing", [Preprocessing(), EVERYTHING])
def test_survives_json(preprocessing):
    assert Preprocessing.from_json(preprocessing.to_json()) == preprocessing
