"""Shapes files and shape flags that are too large, too deep or not plain text."""

import json
import math
import os
import re
import threading
import tracemalloc

import pytest

from tests.harness import python
from tests.tools.test_cli import FLAGS, MEX_ROW, voxkern
from voxkern.cli import output
from voxkern.workloads import catalogue
from voxkern.workloads.checks import Check

pytestmark = pytest.mark.usefixtures("shipped_folder")
CONV = {"input": [1, 8, 8, 8, 8], "out_channels": 8, "kernel": 3}
POOL = {"op": "max_pool3d", "input": [1, 8, 8, 8, 8], "kernel": 2}


@pytest.fixture
def shapes(tmp_path):
    return tmp_path / "layers.json"


def refusal(*arguments):
    (line,) = voxkern(*arguments, code=2).splitlines()
    assert line.isprintable()
    assert len(line) < 600
    return line


REFUSED = {
    "volume": (
        CONV | {"input": [2, 32, 6400, 6400, 6400]},
        "of [2, 32, 6400, 6400, 6400] must be at most 2^40",
    ),
    "beyond int64": (CONV | {"input": [2, 32, 10**20, 8, 8]}, "input must be smaller than 2**31"),
    "output": (
        CONV | {"padding": 10**3, "out_channels": 999},
        "of [1, 999, 2006, 2006, 2006] must be at most 2^40",
    ),
    "padding": (CONV | {"padding": [10**7, 1, 1]}, "a padding must be at most 2^20, but is 10,000,000"),
    "stride": (CONV | {"stride": 10**9}, "a stride must be at most 2^20"),
    "kernel": (CONV | {"kernel": 1000, "padding": "same"}, "taps must be at most 2^24"),
    "phases": (CONV | {"kernel": 65, "stride": 64, "padding": "same"}, "within one stride must be"),
    "line": (CONV | {"kernel": [1, 1, 5000], "stride": 6000, "padding": "same"}, "kernel and stride must"),
    "filters": (CONV | {"out_channels": 10**9}, "out_channels must be at most 2^20"),
    "channels": (POOL | {"input": [1, 10**9, 2, 2, 2]}, "input channels must be at most 2^20"),
    "dilation": (POOL | {"dilation": 10**9, "padding": "full"}, "kernel and dilation must be at most 2^20"),
    "divisor": (POOL | {"op": "avg_pool3d", "divisor_override": -(10**30)}, "divisor_override must be"),
    "instances": (MEX_ROW | {"num_instances": 10**9}, "num_instances must be at most 2^20"),
    "beyond a float": (MEX_ROW | {"epsilon": 10**400}, "'epsilon' must have a value of at most 200"),
    "NaN": (CONV | {"kernel": math.nan}, "kernel must be made of ints"),
    "Infinity": (CONV | {"out_channels": math.inf}, "out_channels must be made of ints"),
    "long value": (CONV | {"kernel": [3] * 10**5}, "'kernel' must have a value of at most 200"),
    "long field": (CONV | {"k" * 10**5: 3}, "is not one of the fields"),
    "many rows": ([CONV] * 20_001, "at most 20,000 layers, but has 20,001"),
    "long row": (["x" * 10**5], "a layer must be an object"),
    "escape in a name": (CONV | {"name": "a\x1b[2J"}, "name must be one line"),
    "half a character": (CONV | {"name": "\ud83d"}, "name must be one line"),
    "two lines in a group": (CONV | {"group": "a\nb"}, "group must be one line"),
    "too deep to parse": ("[" * 10**5, "nested more than 16 deep"),
    "too deep to print": ("[" * 800 + "]" * 800, "nested more than 16 deep"),
    "many digits": ("9" * 10**5, "100000 digits"),
    "empty": ("", "line 1 column 1 (char 0), where it ends"),
    "a comment": ("[\n// encoder\n]", "line 2 column 1 (char 2), at '// encoder"),
    "a trailing comma": ('{"kernel": 3,}', "no comments or trailing commas"),
    "a field twice": ('{"kernel": 3, "kernel": 5}', "has 'kernel' more than once"),
}


@pytest.mark.parametrize("command", ["tune", "check", "inspect"])
@pytest.mark.parametrize("fault", REFUSED)
def test_a_file_is_refused_in_one_short_line(fault, command, shapes):
    content, message = REFUSED[fault]
    shapes.write_text(content if isinstance(content, str) else json.dumps(content))
    line = refusal(command, "--shapes", shapes)
    assert message in line
    assert str(shapes) in line


@pytest.mark.parametrize("digits", [10, 100, 10_000])
def test_flags_have_the_same_limits(digits):
    assert re.search("at most|smaller than", refusal("tune", *FLAGS, "--padding", "9" * digits))


def test_a_file_in_a_code_page_names_the_encodings(shapes):
    shapes.write_text('{"name": "première"}', encoding="cp1252")
    assert "in UTF-8 or UTF-16" in refusal("tune", "--shapes", shapes)


@pytest.mark.parametrize(("op", "flag"), [("causal_conv3d", "cache"), ("coord_conv3d", "radius")])
def test_a_flag_may_be_a_number(op, flag):
    loose, clean = (catalogue.from_row(CONV | {"op": op, flag: value}) for value in (1.0, True))
    assert repr(loose) == repr(clean)


def test_a_huge_file_is_not_read_to_its_end(shapes):
    with shapes.open("wb") as file:
        file.truncate(64 << 20)
    tracemalloc.start()
    try:
        assert "larger than 4 MiB" in refusal("tune", "--shapes", shapes)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_a_pipe_is_read_whole_unless_it_is_endless(shapes):
    os.mkfifo(shapes)
    text = json.dumps([CONV] * 2000)  # more than a pipe holds
    threading.Thread(target=shapes.write_text, args=[text], daemon=True).start()
    assert len(catalogue.from_file(shapes)) == 2000
    assert "larger than 4 MiB" in refusal("tune", "--shapes", "/dev/zero")


def test_names_are_not_compared_in_pairs(shapes, monkeypatch):
    comparisons = []

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    monkeypatch.setattr(catalogue, "from_row", lambda _, name: catalogue.Workload(Name(name), "", None, None))
    shapes.write_text(json.dumps([CONV] * 300))
    assert len(catalogue.from_file(shapes)) == 300
    assert len(comparisons) <= 300


@pytest.mark.parametrize(
    "row",
    [
        CONV | {"input": [2, 32, 1024, 1024, 1024], "out_channels": 32},
        CONV | {"input": [1, 1024, 8, 8, 8], "out_channels": 2048},
        CONV | {"input": [8, 1, 1, 1, 480_000], "kernel": [1, 1, 4096], "stride": [1, 1, 1024]},
        CONV | {"input": [8, 64, 1, 1, 480_000], "kernel": [1, 1, 3], "dilation": [1, 1, 8192]},
        CONV | {"input": [1, 32, 64, 64, 64], "out_channels": 32, "groups": 32, "kernel": 21, "padding": 10},
        POOL | {"input": [8, 2048, 16, 7, 7], "kernel": [16, 7, 7]},
        MEX_ROW | {"epsilon": math.inf},
    ],
)
def test_large_real_layers_are_within_every_limit(row):
    assert Check(catalogue.from_row(row), "contiguous").name == "custom contiguous"


def test_every_built_in_workload_can_be_checked():
    assert all(Check(workload, "contiguous").name for workload in catalogue.built_in())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (CONV | {"input": [1, 8192, 8, 8, 8], "out_channels": 8192}, "elements in a tensor"),
        (CONV | {"padding": 1000, "stride": 1000}, "taps times elements"),
        (CONV | {"padding": 40}, "output positions"),
        (POOL | {"input": [1, 1, 128, 128, 128], "kernel": 128}, "the number of taps"),
        (MEX_ROW | {"input": [2, 512, 8, 8], "num_instances": 4096}, "elements in a tensor"),
    ],
)
def test_check_refuses_what_its_reference_cannot_do_before_any_work(row, message, shapes):
    shapes.write_text(json.dumps([CONV, row]))
    line = refusal("check", "--shapes", shapes)
    assert "layers-2 is too large for the reference" in line
    assert message in line


def test_inspect_needs_no_memory_for_the_volume(shapes):
    shapes.write_text(json.dumps(POOL | {"input": [1, 8, 4096, 4096, 4096], "train": False}))
    (found,) = voxkern("inspect", "--shapes", shapes, "--json")["passes"]
    assert found["kernels"][0]["programs"] > 2**20


def test_a_name_that_the_output_cannot_encode_loses_no_report(shapes, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # as when Windows redirects it
    shapes.write_text(json.dumps(POOL | {"name": "猴", "train": False}))
    printed = python("-m", "voxkern", "check", "--shapes", shapes, "--layout", "contiguous", check=True)
    assert "\\u7334 contiguous" in printed.stdout


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_name_stays_text(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(output.Console, "is_terminal", is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    name = catalogue.from_row(CONV | {"name": "[/b] :smile: {0} é\\"}).name
    for item in output.with_progress([name], str):
        output.print_table(["Check"], [[item]])
    assert all("[/b] :smile: {0} é\\" in stream for stream in capsys.readouterr())
