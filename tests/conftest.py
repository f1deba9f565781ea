import textwrap

import pytest

import stand_in


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "run.whyoom"


@pytest.fixture
def write(tmp_path):
    """Writes a script, with torch imported at its top."""

    def write(source, name="train.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("import torch\n" + textwrap.dedent(source))
        return path

    return write


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: runs on the stand-in CUDA library")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not stand_in.is_possible():
        pytest.skip("the stand-in needs the CUDA build of torch from PyPI")
