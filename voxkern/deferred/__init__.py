"""The graph rewrites with no compiler, for `patch(fuse=True)`. docs/architecture.md explains the design.

The model's Python runs on every call. `recorder` sees its torch calls, `steps` traces each distinct one once,
and `tape` lists them while the model holds `placeholders`. When a value is needed, `programs` rewrites the
tape and runs it. Only this file is imported with voxkern, since the rewrites take seconds to import.
"""

import threading
from typing import Any


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.recorder: Any = None  # It is set while this thread is inside a fused call.


thread = _ThreadState()
