"""The host meter runs, and its null GPU receives the launches that a real one would."""

import pytest

from tests import emulator
from tests.harness import python

pytestmark = pytest.mark.skipif(bool(emulator.why_unavailable()), reason=str(emulator.why_unavailable()))


def test_a_bound_plan_reaches_libcuda_as_often_as_the_first_call():
    script = """
from bench.host.calls import public_calls
from bench.host.null_gpu import in_bare_launches, null_gpu
with null_gpu() as launches:
    call = public_calls(8)["group_norm"]
    for _ in range(3):
        call()
        print(launches.value)
    print(len(in_bare_launches([call], 1)[0]))
"""
    finished = python("-c", script)
    assert finished.stdout.split() == ["3", "6", "9", "1"], finished.stderr


def test_the_meter_has_a_call_of_every_public_op():
    import voxkern
    from bench.host.calls import public_calls

    others = {"conv_output_shape", "mex_offsets_shape"}
    ops = {
        name
        for name in voxkern.__all__
        if getattr(getattr(voxkern, name), "__module__", "").startswith("voxkern.ops")
    }
    assert ops - others <= public_calls(4).keys()
