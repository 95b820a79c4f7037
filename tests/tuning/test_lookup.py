"""Which config or back end a pass gets, given what is stored."""

import logging
from dataclasses import replace

import pytest
import torch

import voxkern
from tests.harness import assert_accurate, compile_passes, workloads
from tests.tuning.harness import CONFIG, LAYER, constant_clock, forward_pass, record
from voxkern.testing import _GPUS
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning import lookup, store, tables
from voxkern.tuning.records import Record
from voxkern.workloads.conv import all_passes

pytestmark = pytest.mark.usefixtures("shipped_folder")


def save(folder, gpu, *records):
    store.save(folder / store.file_name(gpu), gpu, records)
    tables.reload()


def sized(batch, *volume):
    return replace(LAYER, input=(batch, 8, *volume))


def test_the_order_is_user_shipped_same_architecture_heuristic(user_folder, shipped_folder):
    save(shipped_folder, replace(GPU, arch="sm_80"), record(frames=1))
    assert lookup.config_for(forward_pass(), GPU) == forward_pass().default_config(GPU)
    sources = [
        (shipped_folder, replace(GPU, name="Far", sm_count=60)),
        (shipped_folder, replace(GPU, name="Near", sm_count=114)),
        (shipped_folder, GPU),
        (user_folder, GPU),
    ]
    for stages, (folder, gpu) in enumerate(sources, start=4):
        save(folder, gpu, record(num_stages=stages))
        assert lookup.config_for(forward_pass(), GPU).num_stages == stages


@pytest.mark.parametrize(
    ("layer", "stages"),
    [(sized(2, 8, 8, 8), 4), (sized(3, 9, 7, 11), 4), (sized(100, 8, 8, 8), 5), (sized(4, 40, 50, 200), 6)],
)
def test_sizes_match_the_nearest_bucket(layer, stages, user_folder):
    stored = sized(2, 8, 8, 8), sized(64, 8, 8, 8), sized(2, 64, 64, 64)
    records = (record(one, num_stages=at, diagonal=False) for at, one in enumerate(stored, start=4))
    save(user_folder, GPU, *records)
    assert lookup.config_for(forward_pass(layer), GPU).num_stages == stages


def test_a_key_holds_every_setting_of_a_layer():
    changes = [
        {"input": (2, 16, 2, 4, 4)},
        {"filters": 9},
        {"kernel": (1, 2, 1)},
        {"stride": (1, 1, 2)},
        {"dilation": (2, 1, 1)},
        {"groups": 2},
        {"padding_mode": "reflect"},
    ]
    passes = [
        *LAYER.passes(torch.float16, "contiguous", GPU),
        *(forward_pass(replace(LAYER, **change)) for change in changes),
        forward_pass(dtype=torch.bfloat16),
        forward_pass(layout="channels_last"),
        replace(forward_pass(), tf32=True),
        replace(forward_pass(), channels_last=True),
        forward_pass().fused(bias=False),
    ]
    assert len({(pass_.key.pass_name, pass_.key.layer) for pass_ in passes}) == len(passes)


@pytest.fixture
def back_ends(caplog):
    """Runs the layer's four passes, checks them, and tells which went to torch."""
    caplog.set_level(logging.DEBUG, "voxkern")

    def back_ends(name="auto"):
        caplog.clear()
        operands = LAYER.operands(torch.float16, device="cpu")
        with rehearse(constant_clock), voxkern.backend(name):
            assert_accurate(LAYER, operands, all_passes(LAYER.in_voxkern, operands))
        return [message.split(": ")[1].startswith("torch") for message in caplog.messages]

    return back_ends


def records_where(torch_wins):
    return [
        Record(
            pass_.key,
            pass_.default_config(GPU),
            10.0,
            5.0 if wins else 20.0,
            record().triton_version,
            "2",
        )
        for pass_, wins in zip(LAYER.passes(torch.float16, "contiguous", GPU), torch_wins, strict=True)
    ]


@pytest.mark.parametrize("torch_wins", [[True, False, True, False], [False, True, False, True]], ids=str)
def test_auto_leaves_to_torch_the_passes_that_it_won(torch_wins, back_ends, user_folder, caplog):
    save(user_folder, GPU, *records_where(torch_wins))
    assert back_ends() == torch_wins
    assert all(str(user_folder) in message for message in caplog.messages)
    assert back_ends("triton") == [False] * 4


def test_torch_is_not_chosen_when_it_must_be_deterministic(back_ends, user_folder, monkeypatch):
    save(user_folder, GPU, *records_where([True] * 4))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert back_ends() == [False] * 4


def test_another_gpus_times_do_not_choose_torch(back_ends, shipped_folder):
    save(shipped_folder, replace(GPU, name="Other"), *records_where([True] * 4))
    assert back_ends() == [False] * 4


def test_a_stored_config_that_does_not_fit_gives_way(user_folder):
    gpu, layer = _GPUS["sm_86"], workloads("nnunet-128")["nnunet-128"][0]
    save(
        user_folder,
        gpu,
        record(layer, block_m=128, block_n=128, block_k=128, num_stages=3, num_warps=8, diagonal=False),
    )
    operands = layer.new_operands(torch.float16, torch.contiguous_format, "cpu")[:3]
    with (
        voxkern.testing.compile_for("sm_86") as compiled,
        pytest.warns(UserWarning, match="too much shared memory"),
    ):
        layer.in_voxkern(*operands)
    assert compiled[-1].name == "implicit_gemm_kernel"
    assert lookup.config_for(forward_pass(layer), gpu) == forward_pass(layer).default_config(gpu)


def test_a_new_batch_size_compiles_nothing_once_tuned(user_folder):
    gpu, (layer, dtype) = _GPUS["sm_90"], workloads("r3d-64")["r3d-64"]
    passes = layer.passes(dtype, "contiguous", gpu)
    save(
        user_folder, gpu, *(replace(record(), key=one.key, config=one.default_config(gpu)) for one in passes)
    )
    variants = [
        {
            kernel.hash
            for kernel in compile_passes(replace(layer, input=(batch, *layer.input[1:])), dtype, "sm_90")
        }
        for batch in (8, 1, 3, 16, 33)
    ]
    assert all(found == variants[0] for found in variants)


def test_the_stored_config_is_the_one_launched(user_folder):
    save(user_folder, _GPUS["sm_90"], record(num_warps=2))
    assert compile_passes(LAYER, torch.float16, "sm_90")[2].metadata.num_warps == 2 != CONFIG.num_warps
