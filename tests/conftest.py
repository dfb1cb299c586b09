import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when kernels are imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def checkpoints():
    """A folder of real configs, templates and tensor lists, one `org--name` folder for each checkpoint."""
    folder = os.environ.get("PACELINE_CHECKPOINTS")
    if not folder:
        pytest.skip("PACELINE_CHECKPOINTS is not set")
    return Path(folder)
