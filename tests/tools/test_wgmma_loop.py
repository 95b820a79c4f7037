"""The readings of a main loop's drains and overlap, on SASS written out here and on real kernels."""

import json
import re

import pytest
from typer.testing import CliRunner

from voxkern.cli import app, inspect
from voxkern.kernels.conv.config import ConvConfig
from voxkern.testing._wgmma_loop import WgmmaLoop, read_wgmma_loop

SASS = {
    "wgmma": "HGMMA.64x32x16.F32 R24, R4, gdesc[UR4], R24, gsb0",
    "mma": "HMMA.16816.F32 R4, R8, R12, R4",
    "drain": "WARPGROUP.DEPBAR.LE gsb0, 0x0",
    "wait_wgmma_1": "WARPGROUP.DEPBAR.LE gsb0, 0x1",
    "load": "LDG.E.128 R8, desc[UR8][R2.64]",
    "load_shared": "LDS.128 R8, [R2]",
    "copy": "LDGSTS.E.BYPASS.128 [R3], desc[UR8][R2.64], P0",
    "commit": "LDGDEPBAR",
    **{f"wait_copies_{groups}": f"DEPBAR.LE SB0, {groups:#x}" for groups in (0, 1, 2, 14)},
}


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ("load mma", None),
        ("load_shared wgmma drain wgmma wgmma drain", WgmmaLoop(3, 2, 0, 0, None)),
        ("wgmma drain drain", WgmmaLoop(1, 1, 0, 0, None)),
        ("load wgmma load drain load", WgmmaLoop(1, 1, 3, 1, None)),
        # The last trip's wgmma is still in flight at the top.
        ("load drain load wgmma", WgmmaLoop(1, 1, 2, 1, None)),
        ("wgmma wait_wgmma_1 load", WgmmaLoop(1, 0, 1, 1, None)),
        ("drain wait_copies_0 wgmma wgmma copy commit", WgmmaLoop(2, 1, 1, 1, 0)),
        ("wait_copies_0 copy commit wgmma wgmma drain", WgmmaLoop(2, 1, 1, 0, 2)),
        ("wait_copies_0 copy wgmma wgmma copy wgmma commit", WgmmaLoop(3, 0, 2, 2, 1)),
        ("wait_copies_1 wgmma wgmma copy commit", WgmmaLoop(2, 0, 1, 1, 2)),
        ("wait_copies_1 wgmma wgmma copy commit copy commit", WgmmaLoop(2, 0, 2, 2, 0)),
        ("wait_copies_2 wgmma wgmma copy commit copy commit", WgmmaLoop(2, 0, 2, 2, 2)),
        ("wait_copies_14 wgmma copy commit", WgmmaLoop(1, 0, 1, 1, 14)),
        # A wait does not cover a copy that is not committed yet.
        ("copy wait_copies_0 wgmma commit", WgmmaLoop(1, 0, 1, 1, 1)),
        ("wgmma copy commit", WgmmaLoop(1, 0, 1, 1, None)),
    ],
)
def test_a_written_loop(loop, expected):
    assert read_wgmma_loop([SASS[name] for name in loop.split()]) == expected


@pytest.fixture
def inspected(tmp_path, monkeypatch):
    """Runs `voxkern inspect` on a 3x3x3 forward pass with a given config."""

    def run(channels, config, *options):
        row = {"input": [2, channels, 32, 96, 128], "out_channels": channels, "kernel": 3, "padding": 1}
        (tmp_path / "shapes.json").write_text(json.dumps([row | {"train": False}]))
        monkeypatch.setattr(inspect, "config_for", lambda *_: config)
        arguments = ["inspect", f"--shapes={tmp_path}/shapes.json", "--layout=channels_last", *options]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


def main_loop_of(printed):
    (row,) = json.loads(printed)["passes"]
    *helpers, kernel = row["kernels"]
    assert not any(helper["wgmma_loop"] for helper in helpers)
    return WgmmaLoop(**kernel["wgmma_loop"])


@pytest.mark.versions
@pytest.mark.parametrize(("stages", "wgmma_during_copy"), [(3, 8), (4, 16)])
def test_a_pipelined_product_never_drains_and_each_stage_hides_a_copy_for_a_trip(
    stages, wgmma_during_copy, inspected
):
    config = ConvConfig(128, 64, 64, num_warps=4, num_stages=stages, diagonal=False, frames=1)
    assert main_loop_of(inspected(64, config, "--json")) == WgmmaLoop(8, 0, 12, 12, wgmma_during_copy)


@pytest.mark.versions
def test_chained_products_drain_and_two_stages_wait_for_their_copies_at_once(inspected):
    config = ConvConfig(64, 32, 32, num_warps=4, num_stages=2, diagonal=True, frames=32, lines=3)
    loop = main_loop_of(inspected(32, config, "--json"))
    # Each of 3 output rows has 9 dots of 2 wgmma. Triton waits after a dot that feeds another: 18 of the 27.
    assert (loop.wgmma, loop.wgmma_during_copy) == (54, 0)
    assert loop.drains >= 18

    printed = inspected(32, config)
    assert "Ideal time on an H100" in printed
    assert re.search(rf"diagonal +54 +{loop.drains} +{loop.loads_during_wgmma} of {loop.loads} +0", printed)


def test_an_older_architecture_has_no_such_readings(inspected):
    config = ConvConfig(128, 64, 64, num_warps=4, num_stages=3, diagonal=False, frames=1)
    (row,) = json.loads(inspected(64, config, "--json", "--arch=sm_80"))["passes"]
    assert (row["ideal_us"], row["kernels"][-1]["wgmma_loop"]) == (None, None)
