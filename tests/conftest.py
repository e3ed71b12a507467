import pytest


@pytest.fixture(scope="session")
def backend(tmp_path_factory):
    """ExecuTorch registers a backend once for the whole process."""
    pytest.importorskip("executorch.exir")
    from tests.support.recording_backend import registered

    return registered(tmp_path_factory.mktemp("backend"))
