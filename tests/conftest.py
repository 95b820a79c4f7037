import gc
import os

import hypothesis
import pytest
import torch

from voxkern.runtime import compiling
from voxkern.tuning import store, tables

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.harness")
compiling.progress.seconds_to_report = None  # or what a test finds in the log would depend on the clock

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores


def pytest_addoption(parser):
    parser.addoption("--emulate", choices=["sm_80", "sm_90"], help="send `harness.kernels()` to the emulator")


def pytest_configure(config):
    from tests import harness  # only now are its asserts rewritten

    harness.EMULATED_ARCH = config.getoption("emulate")


def pytest_collection_finish():
    gc.freeze()  # or the interpreter's garbage has the collector walk all of torch again and again


@pytest.fixture(autouse=True)
def _seeded_and_without_tf32(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True)
def user_folder(tmp_path, monkeypatch):
    """No test reads or writes the real one."""
    monkeypatch.setenv("VOXKERN_CACHE_DIR", str(tmp_path / "cache"))
    tables.reload()
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def shipped_folder(tmp_path, monkeypatch):
    """Empty, so that a default config is the heuristic's."""
    monkeypatch.setattr(store, "SHIPPED_FOLDER", tmp_path / "shipped")
    return tmp_path / "shipped"


@pytest.fixture
def tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
