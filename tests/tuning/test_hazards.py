"""The search of machine code for races with a wgmma, and the kernels' wait that prevents them."""

import logging
import re
from dataclasses import replace

import pytest
import torch
import triton

import voxkern
from tests.harness import Case, check
from tests.tuning.harness import CONFIG, constant_clock, forward_pass
from voxkern.geometry.activation import NO_ACTIVATION
from voxkern.kernels.conv.config import ConvConfig, WeightGradientConfig
from voxkern.passes.conv import ConvPass
from voxkern.runtime.resources import run_on_binary
from voxkern.testing._compiler import _Driver
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning.hazards import hazards_in, wgmma_hazards
from voxkern.tuning.search import search

# Its accumulator is R24 to R39, and its left operand is R8 to R11.
WGMMA = "HGMMA.64x32x16.F32 R24, R8, gdesc[UR4], R24, gsb0"
OTHER_WGMMA = "HGMMA.64x32x16.F32 R40, gdesc[UR4], R40, gsb0"
WAIT, WAIT_FOR_ALL_BUT_ONE = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"
LOAD = "LDSM.16.M88.4 R8, [R2]"

RACES = {
    "a write to the left operand": [WGMMA, "!HADD2 R11, R4, RZ"],
    "a write after a predicate result": [WGMMA, "!SHFL.BFLY PT, R9, R4, 0x1, 0x1f"],
    "a read of the accumulator": [WGMMA, "!STS [R2], R39", "STS [R2], R40"],
    "the next step's load": [f"!{LOAD}", WGMMA, "@P0 BRA 0x0", WAIT],
    "a wait that leaves it in flight": [OTHER_WGMMA, WGMMA, WAIT_FOR_ALL_BUT_ONE, f"!{LOAD}"],
    "a wait with no commit": [WGMMA.removesuffix(", gsb0"), WAIT, f"!{LOAD}"],
    "a branch around the wait": [WGMMA, "@P0 BRA 0x30", WAIT, f"!{LOAD}"],
    "a branch around a later group": [WGMMA, "BRA P1, 0x30", OTHER_WGMMA, WAIT_FOR_ALL_BUT_ONE, f"!{LOAD}"],
}
SAFE = {
    "a wait at the start of a step": [WAIT, LOAD, WGMMA, "@P0 BRA 0x0", WAIT],
    "a wait that leaves a later group": [WGMMA, OTHER_WGMMA, WAIT_FOR_ALL_BUT_ONE, LOAD],
    "a chain on one accumulator": [WGMMA, WGMMA],
    "reads of the left operand": [WGMMA, "FADD R12, R8, R9", "ISETP.GT.AND P0, PT, R8, R2, PT"],
    "a uniform register": [WGMMA, "UMOV UR24, 0x1"],
    "code that it never reaches": [WGMMA, "BRA 0x30", LOAD, "EXIT", LOAD],
}


@pytest.mark.parametrize("name", RACES | SAFE)
def test_it_finds_the_instructions_that_are_marked(name):
    code = (RACES | SAFE)[name]
    sass = "\n".join(f"/*{16 * index:04x}*/ {line.lstrip('!')} ;" for index, line in enumerate(code))
    assert hazards_in(sass) == [line[1:] for line in code if line.startswith("!")]


LAYER = Case((1, 32, 8, 16, 16), 32)
PLAIN = ConvConfig(64, 32, 32, 4, 3, True, 8)
PLAIN_GRADIENT = WeightGradientConfig(64, 32, 32, 4, 3, True, 8, 2)
LOOPS = {  # name: (the pass's index, its config, whether it has a prologue)
    "forward": (0, replace(PLAIN, lines=2), False),
    "forward with a prologue": (0, PLAIN, True),
    "weight gradient": (2, replace(PLAIN_GRADIENT, step_frames=2), False),
    "weight gradient with a prologue": (2, PLAIN_GRADIENT, True),
}


@pytest.mark.versions
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_with_left_operands_in_registers_races_only_without_its_first_wait(name):
    index, config, has_prologue = LOOPS[name]
    pass_ = LAYER.passes(torch.float16, "channels_last", GPU)[index]
    if has_prologue:
        pass_ = pass_.fused(normed=NO_ACTIVATION)
    with voxkern.testing.compile_for("sm_90"):
        launches = pass_.plan(config).compile()
    (kernel,) = (launch.kernel for launch in launches if "wgmma" in launch.kernel.asm["ptx"])
    assert wgmma_hazards(kernel) == []
    assert hazards_in(run_on_binary(kernel, "cuobjdump", "-sass").replace(WAIT, "NOP", 1))


def test_the_tuner_drops_a_candidate_that_races(monkeypatch, caplog):
    def without_waits_at_three_stages(kernel, *command):
        sass = run_on_binary(kernel, *command)
        return re.sub(r"WARPGROUP\.DEPBAR.*;", "NOP ;", sass) if kernel.metadata.num_stages == 3 else sass

    caplog.set_level(logging.DEBUG, "voxkern")
    racing, safe = (replace(CONFIG, num_stages=stages) for stages in (3, 4))
    monkeypatch.setattr(ConvPass, "candidates", lambda *_: [CONFIG, racing, safe])
    monkeypatch.setattr("voxkern.tuning.hazards.run_on_binary", without_waits_at_three_stages)
    with rehearse(constant_clock) as target:
        search(forward_pass(), target)
    assert f"dropped {racing}: it races" in caplog.text
    assert f"{safe} takes" in caplog.text
    assert f"{racing} takes" not in caplog.text


@pytest.mark.versions
def test_the_interpreter_runs_the_wait_on_a_machine_with_a_hopper_gpu(monkeypatch):
    default = ConvPass.default_config
    monkeypatch.setattr(triton.runtime.driver, "_active", _Driver(GPU))
    monkeypatch.setattr(
        ConvPass,
        "default_config",
        lambda pass_, gpu: replace(CONFIG, lines=2) if pass_.name == "forward" else default(pass_, gpu),
    )
    case = Case((1, 8, 2, 4, 4), 8, (1, 3, 1), padding=((0, 0), (1, 1), (0, 0)))
    check(case, case.operands(torch.float16, device="cpu"), voxkern.testing.interpret)
