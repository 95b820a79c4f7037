"""A new convolution algorithm takes its own code and one line in the list."""

import json
from dataclasses import dataclass, replace
from typing import ClassVar

import pytest
import torch
import triton
import triton.language as tl

import voxkern
from tests.harness import Case, assert_accurate
from tests.tuning.harness import CONFIG, forward_pass, record
from voxkern.kernels.conv import algorithms
from voxkern.kernels.conv.igemm import ImplicitGemm
from voxkern.kernels.conv.interface import Algorithm
from voxkern.kernels.conv.problem import Fusion
from voxkern.runtime.config import Config
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning import store, tables
from voxkern.tuning.lookup import config_for
from voxkern.tuning.records import Record

LAYER = Case((2, 1, 2, 4, 4), 1, (1, 1, 1), padding=((0, 0),) * 3)


@triton.jit
def scale_kernel(x, weight, y, count, BLOCK: tl.constexpr, first_program):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < count) * tl.load(weight), at < count)


@dataclass(frozen=True)
class ScaleConfig(Config):
    block_m: int


class Scale(Algorithm):
    """A 1x1x1 layer of one channel, with nothing fused, is a multiplication."""

    name = "scale"
    config_types: ClassVar = {"fprop": ScaleConfig}

    def supports(self, problem):
        geometry = problem.geometry
        is_scalar = geometry.weight_shape == (1,) * 5 and geometry.input_shape == geometry.output_shape
        return is_scalar and problem.fusion == Fusion()

    def can_run(self, problem, gpu):
        return gpu.arch == "sm_90" and self.supports(problem)

    def default_config(self, problem, gpu):
        return ScaleConfig(16)

    def build(self, plan, problem, config, tensors):
        x, count = plan.contiguous(tensors.x[0].tensor), tensors.result.numel()
        programs = triton.cdiv(count, config.block_m)
        plan.launch(scale_kernel, programs, x, tensors.weight, tensors.result, count, BLOCK=config.block_m)


@pytest.fixture
def listed(monkeypatch):
    monkeypatch.setattr(algorithms, "ALGORITHMS", [Scale(), *algorithms.ALGORITHMS])


def problem_of(layer=LAYER):
    return layer.passes(torch.float16, "contiguous", GPU, bias=False)[0]


def store_scale():
    stored = replace(record(), key=problem_of().key, config=ScaleConfig(32), algorithm="scale")
    tables.user_table(GPU).save(GPU, stored)
    tables.reload()


@pytest.mark.usefixtures("listed")
def test_an_algorithm_is_a_candidate_until_it_is_verified(monkeypatch):
    problem = problem_of()
    *others, last = problem.candidates(GPU)
    assert (problem.default_config(GPU), last) == (others[0], ScaleConfig(16))
    monkeypatch.setattr(Scale, "is_verified", True)
    assert problem.candidates(GPU) == [problem.default_config(GPU), *others] == [last, *others]
    assert problem.default_config(replace(GPU, arch="sm_80")) != last


@pytest.mark.usefixtures("listed")
def test_the_tuner_picks_it_and_a_later_process_runs_it(user_folder, monkeypatch):
    monkeypatch.setattr(ImplicitGemm, "candidates", Algorithm.candidates)  # Fewer kernels to compile.
    built = []
    real_build = Scale.build
    monkeypatch.setattr(Scale, "build", lambda *arguments: built.append(1) or real_build(*arguments))

    def clock(run):
        is_torch = run.func.__name__ == "run_torch"
        return 1.0 if not is_torch and run.func.__self__.plan.launches[0].kernel is scale_kernel else 2.0

    input, weight, bias, grad_output = LAYER.operands(torch.float16, device="cpu")
    with rehearse(clock):
        with voxkern.autotune():
            LAYER.in_voxkern(input, weight)
        (entry,) = json.loads((user_folder / store.file_name(GPU)).read_text())["entries"]
        assert (entry["algorithm"], entry["config"]) == ("scale", {"block_m": 16})
        tables.reload()
        built.clear()
        output = LAYER.in_voxkern(input, weight)
    assert built == [1]
    assert_accurate(LAYER, [input, weight, bias.zero_(), grad_output], [output, None, None, None])


@pytest.mark.usefixtures("listed")
def test_a_record_is_not_used_where_its_algorithm_cannot_run():
    store_scale()
    padded = problem_of(replace(LAYER, padding=((1, 1),) * 3))
    assert padded.key == problem_of().key
    assert config_for(problem_of(), GPU) == ScaleConfig(32)
    for problem in padded, problem_of().fused(bias=True):
        assert config_for(problem, GPU) == problem.default_config(GPU)


def test_a_record_of_an_unknown_algorithm_is_not_used():
    store_scale()
    with pytest.warns(UserWarning, match="no algorithm 'scale' for conv3d.forward"):
        assert config_for(problem_of(), GPU) == problem_of().default_config(GPU)


@pytest.mark.usefixtures("listed")
@pytest.mark.parametrize(("padding", "name"), [(0, "pointwise"), (1, "igemm")])
def test_a_record_that_names_no_algorithm_keeps_its_meaning(padding, name):
    layer = replace(LAYER, padding=((padding, padding),) * 3)
    entry = record(LAYER).to_json()
    assert "algorithm" not in Record.from_json(entry).to_json()
    tables.user_table(GPU).remember(Record.from_json(entry))
    config = config_for(forward_pass(layer), GPU)
    assert (config, forward_pass(layer).algorithm_for(config, GPU)) == (CONFIG, name)
