"""`voxkern run`, as a user runs it: what the program gets, what its caller gets, and the last line."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import venv

import pytest
import torch
from typer.testing import CliRunner

from tests.harness import DEVICE, ROOT, TWO_RANKS
from voxkern.cli import app
from voxkern.cli.run.summary import summarise
from voxkern.graph import backend, report
from voxkern.runtime import device, journal

RUN = sys.executable, "-m", "voxkern", "run", "--"
# This stands in for Inductor, whose C++ takes seconds to build, and notes the settings that reach it.
WITHOUT_INDUCTOR = """
import torch
from voxkern import _inductor
seen = []
_inductor.compile_with_inductor = lambda graph, _, settings, *rest: seen.append(settings) or graph.forward
"""


def environment(**changes):
    inherited = {name: value for name, value in os.environ.items() if name != "nnUNet_compile"}
    return inherited | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | changes


def run(*command, status=0, env=None, **options):
    """Gives the standard output, and the last line of the standard error."""
    options = {"cwd": ROOT, "env": environment(**env or {}), "capture_output": True, "text": True} | options
    finished = subprocess.run([*RUN, *map(str, command)], **options)
    assert finished.returncode == status, finished.stderr
    return finished.stdout, finished.stderr.splitlines()[-1]


@pytest.fixture
def script(tmp_path):
    def write(*parts):
        (tmp_path / "program.py").write_text("\n".join(map(textwrap.dedent, parts)))
        return sys.executable, tmp_path / "program.py"

    return write


@contextlib.contextmanager
def started(*command):
    """Gives the process once the program has printed a line. It has a process group of its own."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=environment(), text=True, start_new_session=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            yield process
        finally:
            process.kill()


def test_a_program_without_torch_gets_only_what_it_was_given(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("owner = 'the user'")
    program = script("""
        import sys
        loaded = [name for name in sys.modules if name.startswith(("torch", "voxkern"))]
        import json, os, sitecustomize
        extra = os.read(int(os.environ["EXTRA"]), 9).decode()
        setting = os.environ["nnUNet_compile"]
        print(json.dumps([sys.argv[1:], input(), extra, loaded, sitecustomize.owner, setting]))
        sys.exit(7)
    """)
    arguments = ["--help", "--", "two words", "$(x)", "*", ""]
    reading, writing = os.pipe()
    os.write(writing, b"inherited")
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{environment()['PYTHONPATH']}", "EXTRA": str(reading)}
    printed, line = run(*program, *arguments, status=7, env=env, input="typed\n", pass_fds=[reading])
    os.close(reading), os.close(writing)
    assert json.loads(printed) == [arguments, "typed", "inherited", [], "the user", "true"]
    assert line.startswith("voxkern: compiled nothing. The program failed or was stopped")


@pytest.mark.sweep
def test_the_users_setting_stands_and_an_empty_path_adds_no_folder():
    env = {"PYTHONPATH": "", "nnUNet_compile": "f"}
    printed, _ = run("sh", "-c", 'echo "$nnUNet_compile"; echo "$PYTHONPATH"', env=env)
    assert printed.splitlines() == ["f", str(ROOT / "voxkern/cli/run/startup")]


def test_a_command_that_cannot_start_gets_one_line(tmp_path):
    (tmp_path / "text").touch()
    for name, status, reason in ("absent", 127, "command not found"), ("text", 126, "Permission denied"):
        result = CliRunner().invoke(app, ["run", "--", str(tmp_path / name)])
        assert result.exit_code == status
        assert result.output == f"voxkern: cannot run '{tmp_path / name}': {reason}\n"
    assert "Put python before" in CliRunner().invoke(app, ["run", "--", "train.py"]).output
    assert CliRunner().invoke(app, ["run", "--"]).exit_code == 2


ECHOES_SIGNALS = """
    import os, signal
    heard, hearing = os.pipe()
    os.set_blocking(hearing, False)
    signal.set_wakeup_fd(hearing)  # It gets a byte for every delivery, where Python's handlers may merge two.
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1:
        signal.signal(number, lambda *_: None)
    print("ready", flush=True)
    while True:
        print(os.read(heard, 1)[0], flush=True)
"""


def test_each_signal_is_delivered_once_and_death_by_one_is_reproduced(script):
    with started(*RUN, *script(ECHOES_SIGNALS)) as process:
        alone = [
            (os.kill, number) for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1)
        ]
        # Ctrl-C goes to the group. A second delivery would be read in place of a later signal.
        for send, number in *alone, (os.killpg, signal.SIGINT):
            send(process.pid, number)
            assert int(process.stdout.readline()) == number
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        process.send_signal(signal.SIGUSR2)
        printed, errors = process.communicate()
    assert (process.returncode, printed) == (-signal.SIGUSR2, "")
    assert errors.startswith("voxkern: compiled nothing.")
    assert errors.count("\n") == 1


def test_ctrl_c_reaches_a_program_that_has_left_the_group(script):
    with started(*RUN, *script("import os; os.setpgid(0, 0)", ECHOES_SIGNALS)) as process:
        os.killpg(process.pid, signal.SIGINT)
        assert int(process.stdout.readline()) == signal.SIGINT


@pytest.mark.sweep
def test_torchs_own_back_end_for_cond_is_not_taken_for_the_programs(script):
    program = script("import torch; torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.ones(2),))")
    assert "never called torch.compile" in run(*program)[1]


@pytest.mark.sweep
def test_killing_voxkern_leaves_no_orphan(script):
    with started(*RUN, *script(ECHOES_SIGNALS)) as process:
        process.kill()
        assert process.stdout.read() == ""  # The pipe ends only when the program has.


@pytest.mark.sweep
def test_nohup_still_protects_the_program(script):
    with started("nohup", *RUN, *script("print('ready', flush=True); print(input())")) as process:
        os.killpg(process.pid, signal.SIGHUP)
        assert process.communicate("alive\n")[0] == "alive\n"
    assert process.returncode == 0


@pytest.mark.versions
def test_every_way_to_compile_gets_our_back_end_unless_it_names_one(script):
    program = script(
        """
        import sys, torch
        assert not {"torch._dynamo", "voxkern"} & sys.modules.keys()
        """,
        WITHOUT_INDUCTOR,
        """
        import os
        from torch import compile
        x = torch.ones(3)

        def is_ours(function):
            before = len(seen)
            function(x)
            return len(seen) > before

        class Model(torch.nn.Module):
            def forward(self, x):
                return x + 1

        (model := Model()).compile()
        assert is_ours(model)
        assert is_ours(compile(lambda x: x + 2, mode="max-autotune")) and seen[-1]["max_autotune"]
        assert is_ours(torch.compile(options={"epilogue-fusion": False})(lambda x: x + 3))
        assert seen[-1]["epilogue_fusion"] is False
        assert is_ours(dynamic := torch.compile(lambda x: x + 4, dynamic=True))
        x = torch.ones(5)
        assert not is_ours(dynamic)  # It is not compiled again.
        assert is_ours(torch.compile(lambda x: torch.compile(torch.sin)(x), fullgraph=True))
        assert not is_ours(torch.compile(lambda x: x, backend="inductor"))
        assert not is_ours(torch.compile(lambda x: x + 5, backend="eager"))
        if hasattr(torch.compiler, "set_default_backend"):
            torch.compiler.set_default_backend("eager")
            assert not is_ours(torch.compile(lambda x: x + 6))
            torch.compiler.set_default_backend(None)
        assert is_ours(torch.compile(lambda x: x + 7))
        os._exit(0)
        """,
    )
    _, line = run(*program)
    assert line.startswith("voxkern: compiled 6 graphs on cpu.")
    assert line.endswith("The program chose the back end eager itself, which was kept.")


@pytest.mark.sweep
def test_children_and_ranks_are_reached_and_a_nested_run_reports_to_both(script):
    program = script(
        WITHOUT_INDUCTOR,
        """
        import multiprocessing

        def work():
            torch.compile(lambda x: x + 1)(torch.ones(1))
            assert len(seen) == 1

        if __name__ == "__main__":
            for method in "fork", "spawn":
                (child := multiprocessing.get_context(method).Process(target=work)).start()
                child.join()
                assert child.exitcode == 0
            work()
        """,
    )
    printed, line = run(*RUN, program[0], *TWO_RANKS, program[1])
    assert printed == ""
    assert line.startswith("voxkern: compiled 6 graphs on cpu.")


@pytest.mark.sweep
def test_the_line_counts_convolutions_or_says_that_the_cache_had_them(script, tmp_path):
    program = script(f"""
        import torch
        from torch import nn
        layers = nn.Conv3d(1, 4, 3), nn.InstanceNorm3d(4), nn.ReLU(), nn.ConvTranspose3d(4, 2, 2, 2)
        model, x = nn.Sequential(*layers).to("{DEVICE}"), torch.randn(1, 1, 6, 6, 6, device="{DEVICE}")
        (output := torch.compile(model)(x)).sum().backward()
        torch.testing.assert_close(output, model(x), atol=1e-2, rtol=0)  # A GPU uses TF32.
    """)
    cold, warm = (run(*program, env={"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)})[1] for _ in range(2))
    assert cold.startswith(f"voxkern: compiled 1 graph on {DEVICE}. Its ops took 2 of 2 convolutions.")
    assert f"on {DEVICE}. torch's cache held 1 graph that voxkern rewrote earlier." in warm
    assert (
        ("without the Triton kernels" in cold) == ("without the Triton kernels" in warm) == (DEVICE == "cpu")
    )


@pytest.mark.sweep
def test_a_python_without_voxkern_keeps_working_and_is_named(script, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    _, program = script(f"""
        import sys
        sys.path[:] = [path for path in sys.path + {sys.path!r} if path not in ("", {str(ROOT)!r})]
        sys.modules["voxkern"] = None  # It may be installed beside torch.
        import torch
        print(torch.compile(lambda x: x)(3))
    """)
    printed, line = run(tmp_path / "other/bin/python", program)
    assert printed == "3\n"
    assert line.startswith(
        f"voxkern: compiled nothing. {tmp_path}/other/bin/python cannot load voxkern (Module"
    )


@pytest.mark.parametrize(
    ("events", "advice"),
    [
        ([], "saw no Python import torch"),
        (["torch"], "never called torch.compile"),
        (["torch", "default"], "no graph was finished"),
    ],
)
def test_the_line_says_why_nothing_was_compiled(events, advice):
    assert advice in summarise([{"event": event} for event in events])


@pytest.fixture
def line(tmp_path, monkeypatch):
    """Gives the line for what this process has compiled. One journal's folder is gone, as a daemon finds."""
    monkeypatch.setenv(journal.VARIABLE, os.pathsep.join([f"{tmp_path}/gone/journal", f"{tmp_path}/journal"]))
    return lambda: summarise(journal.read(tmp_path / "journal"))


def test_a_gpu_without_kernels_is_not_said_to_be_served(line, monkeypatch):
    monkeypatch.setattr(device, "why_no_kernels", lambda _: "it is too old")
    report.Outcome([torch.ones(1), torch.ones(1, device="meta")]).record()
    assert line() == "compiled 1 graph on meta. It left 1 graph to Inductor, since it is too old."


def test_a_failed_rewrite_is_not_said_to_be_served(line, monkeypatch):
    def compile_only_unchanged(graph, examples, settings, undecomposed=()):
        assert not undecomposed
        return graph.forward

    monkeypatch.setattr(backend._inductor, "compile_with_inductor", compile_only_unchanged)
    with pytest.warns(UserWarning, match="a rewrite failed"):
        backend.compile_graph(torch.fx.symbolic_trace(torch.nn.ReLU()), [torch.ones(1)])
    assert line() == "compiled 1 graph on cpu. It left 1 graph to Inductor, since a rewrite failed."
