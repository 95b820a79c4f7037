"""Makes an event that a fused model records come after its earlier calls. A function mode cannot see one."""

import functools
from types import ModuleType
from typing import Any

from voxkern import _torch
from voxkern.deferred import thread


@functools.cache
def watch_events(device_module: ModuleType) -> None:
    """Wrap the methods of a module such as `torch.cuda`, for the life of the process."""
    record, wait_stream = device_module.Event.record, device_module.Stream.wait_stream

    @functools.wraps(record)
    def record_after_calls(event: Any, stream: Any = None) -> None:
        # The mode is off while a tape runs, and the tuner records events then.
        if thread.recorder and _torch.has_function_modes():
            thread.recorder.launch_all(stream)
        record(event, stream)

    @functools.wraps(wait_stream)
    def wait_without_flush(waiting: Any, stream: Any) -> None:
        """The recorder orders streams itself. A flush here would cost an offloaded model all its fusions."""
        with _torch.without_torch_function():
            wait_stream(waiting, stream)

    device_module.Event.record, device_module.Stream.wait_stream = record_after_calls, wait_without_flush
