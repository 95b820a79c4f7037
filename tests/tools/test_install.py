"""A wheel, and an install from a git URL, work outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.sweep
_OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
_SHIPPED = "voxkern/autotune_configs/sample.sm_90.132sm.json"
_USE = """
import importlib.resources, sys, torch, voxkern
print(voxkern.__file__)
is_typed = (importlib.resources.files("voxkern") / "py.typed").is_file()
print("triton" in sys.modules, torch.cuda.is_initialized(), is_typed)
voxkern.patch(layer := torch.nn.Conv3d(1, 1, 2, bias=False))
torch.nn.init.ones_(layer.weight)
with voxkern.testing.interpret():
    print(layer(torch.ones(1, 2, 2, 2)).item())
"""
_HOOKED = "import torch; print(torch.compile.__code__.co_filename)"


def run(*command, **options):
    finished = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the package as it stands, with a tuning file to ship."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "voxkern", folder / "voxkern", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, folder)
    shutil.copy(ROOT / "tests/vectors/tuning-format-1.json", folder / _SHIPPED)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "A copy"]:
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_works_elsewhere(route, source, tmp_path):
    package, target = f"git+{source.as_uri()}", tmp_path / "installed"
    if route == "wheel":
        run(sys.executable, "-m", "pip", "wheel", *_OFFLINE, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "pip", "install", *_OFFLINE, "--target", target, package)
    shutil.rmtree(source)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(target)}}
    assert run(sys.executable, "-c", _USE, **elsewhere).splitlines() == [
        str(target / "voxkern/__init__.py"),
        "False False True",
        "8.0",
    ]
    listed = run(target / "bin/voxkern", "configs", "list", "--json", **elsewhere)
    sample = {file["file"]: file for file in json.loads(listed)["files"]}[str(target / _SHIPPED)]
    assert sample["source"] == "shipped"
    assert sample["usable"] > 0
    hook = run(target / "bin/voxkern", "run", "--", sys.executable, "-c", _HOOKED, **elsewhere)
    assert hook.strip() == str(target / "voxkern/cli/run/startup/sitecustomize.py")
    assert "pointwise" in run(target / "bin/voxkern", "inspect", "nnunet-head", **elsewhere)
