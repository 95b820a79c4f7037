"""Tuning files: their format, concurrent and killed writers, and everything that can be wrong with one."""

import json
import multiprocessing
import os
import re
import signal
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.harness import ROOT, assert_accurate
from tests.tuning.harness import CONFIG, LAYER, constant_clock, forward_pass, record
from voxkern.testing import _GPUS
from voxkern.testing._rehearsal import GPU, rehearse
from voxkern.tuning import lookup, store, tables

pytestmark = pytest.mark.usefixtures("shipped_folder")


@pytest.fixture
def path(user_folder):
    return user_folder / store.file_name(GPU)


def stored_filters(path):
    records, reasons = store.read(path).records()
    assert not reasons
    return sorted(dict(found.key.layer)["out_channels"] for found in records)


def save_layers(path, filters):
    for count in filters:
        store.save(path, GPU, [record(replace(LAYER, filters=count))])


def in_forks(*jobs):
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_a_file_of_format_1_opens_whole():
    """The sample is as the first release wrote it. It must never be regenerated."""
    stored = store.read(ROOT / "tests/vectors/tuning-format-1.json")
    records, reasons = stored.records()
    assert (vars(stored.gpu), len(records), reasons) == (vars(GPU), 4, [])
    assert {found.key for found in records} == {
        one.key for one in LAYER.passes(torch.float16, "contiguous", GPU)
    }


def test_saving_replaces_only_the_same_key(path):
    save_layers(path, [8, 16])
    store.save(path, GPU, [record(frames=3)])
    assert stored_filters(path) == [8, 16]
    assert record(frames=3) in store.read(path).records()[0]
    assert len([line for line in path.read_text().splitlines() if '"pass"' in line]) == 2


def test_cards_that_share_a_name_do_not_share_a_file():
    assert (
        len({store.file_name(gpu) for gpu in (GPU, replace(GPU, sm_count=114), replace(GPU, arch="sm_100"))})
        == 3
    )
    assert (
        store.file_name(replace(GPU, name="NVIDIA H100 80GB/HBM3 (x)"))
        == "nvidia-h100-80gb-hbm3-x.sm_90.132sm.json"
    )


@pytest.mark.parametrize(
    ("platform", "variables", "expected"),
    [
        ("linux", {}, "/h/.cache/voxkern"),
        ("linux", {"XDG_CACHE_HOME": "/x", "VOXKERN_CACHE_DIR": ""}, "/x/voxkern"),
        ("darwin", {}, "/h/Library/Caches/voxkern"),
        ("win32", {"LOCALAPPDATA": "/l"}, "/l/voxkern"),
        ("linux", {"VOXKERN_CACHE_DIR": "~/mine"}, "/h/mine"),
    ],
)
def test_the_users_folder(platform, variables, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"HOME": "/h", **variables})
        patch.setattr("sys.platform", platform)
        folder = store.user_folder()
    assert folder == Path(expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_eight_processes_lose_no_entry(path):
    jobs = [lambda first=first: save_layers(path, range(first, 81, 8)) for first in range(1, 9)]
    assert in_forks(*jobs) == [0] * 8
    assert stored_filters(path) == list(range(1, 81))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_in_mid_write_loses_no_earlier_entry(path):
    def die(descriptor):
        os.ftruncate(descriptor, 100)
        os.kill(os.getpid(), signal.SIGKILL)

    def write_and_die():
        os.fsync = die
        save_layers(path, [3])

    save_layers(path, [1, 2])
    assert in_forks(write_and_die) == [-signal.SIGKILL]
    assert stored_filters(path) == [1, 2]
    save_layers(path, [4])  # the dead writer's lock is gone
    assert stored_filters(path) == [1, 2, 4]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor_loads(encoding, path):
    store.save(path, GPU, [record()])
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert lookup.config_for(forward_pass(), GPU) == CONFIG


def edit_entry(**changes):
    def edit(text):
        stored = json.loads(text)
        entry = stored["entries"][0]
        for name, value in changes.items():
            (entry["config"] if name in entry["config"] else entry)[name] = value
        return json.dumps(stored)

    return edit


FAULTS = {
    "cut short": (lambda text: text[:200], "is damaged"),
    "empty": (lambda text: "", "is damaged.*where it ends"),
    "not an object": (lambda text: "[1]", "is damaged.*no 'format'"),
    "stray comma": (lambda text: text.replace("\n ]", ",\n ]"), "is damaged.*trailing commas.*line [56]"),
    "text for the format": (
        lambda text: text.replace('"format": 1', '"format": "1"'),
        "format must be a number",
    ),
    "nameless GPU": (lambda text: text.replace('"name"', '"Name"'), "is damaged.*no 'name'"),
    "huge": (lambda text: text + " " * (16 << 20), "is damaged.*larger than 16 MiB"),
    "deep": (lambda text: text.replace("[2, 1, 1]", "[" * 800 + "]" * 800), "is damaged.*nested"),
    "field twice": (lambda text: text.replace('"batch"', '"batch": 1, "batch"'), "'batch' more than once"),
    "misspelt dtype": (lambda text: text.replace("float16", "fp16"), "entry 1: dtype must be"),
    "newer": (lambda text: text.replace('"format": 1', '"format": 2'), "from a newer voxkern"),
    "entry not an object": (lambda text: text.replace('"entries": [', '"entries": [null,'), "entry 1: "),
    "other revision": (edit_entry(revision=0), "stale or damaged.*revision 0"),
    "other Triton": (edit_entry(triton="3.1.0"), "stale entries, from Triton 3.1.0"),
    "odd block": (edit_entry(block_m=48), "block_m cannot be 48"),
    "zero frames": (edit_entry(frames=0), "frames cannot be 0"),
    "text for a number": (edit_entry(triton_us="fast"), 'triton_us must be a number, but is "fast"'),
    "nested layer": (lambda text: text.replace("[2, 1, 1]", "[[2], 1, 1]"), "kernel must be a list of 3"),
}


def run_twice_and_collect_warnings():
    operands = LAYER.operands(torch.float16, device="cpu")
    with warnings.catch_warnings(record=True) as caught, rehearse(constant_clock):
        warnings.simplefilter("always")
        outputs = [LAYER.in_voxkern(*operands[:3]) for _ in range(2)]
    assert_accurate(LAYER, operands, [outputs[1], None, None, None])
    return [str(warning.message) for warning in caught if "voxkern" in str(warning.message)]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_file_warns_once_by_name_and_the_op_runs(fault, path):
    spoil, message = FAULTS[fault]
    store.save(path, GPU, [record()])
    path.write_text(spoil(path.read_text()))
    (warning,) = run_twice_and_collect_warnings()
    assert str(path) in warning
    assert re.search(message, warning)


def test_saving_keeps_what_this_release_cannot_use(path):
    store.save(path, GPU, [record()])
    path.write_text(edit_entry(revision=99)(path.read_text()))
    (later,) = store.read(path).entries
    store.save(path, GPU, [record()])
    assert later in store.read(path).entries
    assert store.read(path).records()[0] == [record()]


def test_a_newer_file_is_never_overwritten(path):
    path.parent.mkdir()
    path.write_text('{"format": 2}')
    with pytest.raises(store.StoreError, match="newer"):
        store.save(path, GPU, [record()])
    assert path.read_text() == '{"format": 2}'


def test_a_damaged_file_is_set_aside(path):
    path.parent.mkdir()
    for text in "first", "second":
        path.write_text(text)
        store.save(path, GPU, [record()])
    assert stored_filters(path) == [8]
    assert sorted(aside.read_text() for aside in path.parent.glob("*.damaged-*")) == ["first", "second"]


def test_autotune_says_where_a_damaged_file_went(path):
    path.parent.mkdir()
    path.write_text("{")
    with pytest.warns(UserWarning, match="damaged") as caught, rehearse(constant_clock) as target:
        lookup.tune(LAYER.passes(torch.float16, "contiguous", GPU)[3], target)
    assert str(path.with_suffix(".damaged-1")) in str(caught[-1].message)


def test_a_save_never_makes_a_file_too_large_to_read(path, monkeypatch):
    save_layers(path, [1])
    monkeypatch.setattr(store, "_MAX_BYTES", path.stat().st_size)
    with pytest.raises(store.StoreError, match="would grow beyond"):
        save_layers(path, [2])
    assert stored_filters(path) == [1]


@pytest.fixture
def target(path, tmp_path):
    """Of a relative link at `path`. Neither it nor its folder exists yet."""
    path.parent.mkdir()
    path.symlink_to("../project/tuned.json")
    return tmp_path / "project/tuned.json"


def test_saving_follows_a_link_and_locks_beside_its_target(path, target):
    save_layers(path, [1, 2])
    assert path.is_symlink()
    assert stored_filters(target) == [1, 2]
    assert list(path.parent.iterdir()) == [path]


def test_a_damaged_target_is_set_aside_and_its_link_stays(path, target):
    target.parent.mkdir()
    target.write_text("{")
    assert store.save(path, GPU, [record()]) == target.with_suffix(".damaged-1")
    assert path.is_symlink()
    assert stored_filters(target) == [8]


def test_deleting_a_link_leaves_its_target(path, target):
    save_layers(path, [1])
    store.delete(path)
    assert not path.is_symlink()
    assert stored_filters(target) == [1]


def test_what_is_not_a_regular_file_is_neither_read_nor_replaced(path, target):
    target.parent.mkdir()
    os.mkfifo(target)
    for use in store.read, lambda path: save_layers(path, [1]):
        with pytest.raises(store.StoreError, match="not a regular file"):
            use(path)
    assert [found.is_fifo() for found in target.parent.iterdir()] == [True]


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o444], ids=oct)
def test_saving_keeps_the_mode(mode, path):
    save_layers(path, [1])
    path.chmod(mode)
    save_layers(path, [2])
    assert (path.stat().st_mode & 0o777, stored_filters(path)) == (mode, [1, 2])


def test_shipped_files_are_whole_and_name_their_gpu():
    folder = ROOT / "voxkern/autotune_configs"
    assert store.files_in(folder) == sorted(folder.glob("*.json"))
    for shipped in store.files_in(folder):
        stored = store.read(shipped)
        assert shipped.name == store.file_name(stored.gpu)
        assert stored.gpu.name not in (GPU.name, _GPUS["sm_90"].name)
        assert stored.records()[1] == []


def test_files_are_read_once(path):
    store.save(path, GPU, [record()])
    assert lookup.config_for(forward_pass(), GPU) == CONFIG
    path.unlink()
    assert lookup.config_for(forward_pass(), GPU) == CONFIG
    tables.reload()
    assert lookup.config_for(forward_pass(), GPU) != CONFIG
