import shutil

import pytest

from tests.support import Cli


def pytest_collection_modifyitems(items):
    if not shutil.which("nvidia-smi"):
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)
