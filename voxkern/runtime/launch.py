"""One kernel launch through Triton's public interface, with build failures told apart from other errors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from voxkern.runtime.failures import BuildError


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: Sequence[Any]
    constants: dict[str, Any]  # The arguments that are passed by name, and Triton's options.

    def compile(self) -> Any:
        """Return the CompiledKernel, or a FutureKernel under `triton.AsyncCompileMode`. Nothing runs."""
        try:
            return self.kernel.warmup(*self.arguments, grid=(self.programs,), **self.constants)
        except Exception as error:
            raise BuildError(error) from error


def start(kernel: Any, programs: int, arguments: Sequence[Any], constants: dict[str, Any]) -> Any:
    """Launch the kernel, and return its CompiledKernel. Raise BuildError if it cannot be built or loaded."""
    try:
        return kernel[(programs,)](*arguments, **constants)
    except Exception as error:
        from triton import OutOfResources

        if isinstance(error, OutOfResources) or not _loads(Launch(kernel, programs, arguments, constants)):
            raise BuildError(error) from error
        raise


def _loads(launch: Launch) -> bool:
    """Compile and load the kernel again, since an error's type does not tell which stage raised it."""
    try:
        if compiled := launch.compile():
            compiled[1, 1, 1]  # Indexing with a grid loads the binary.
    except Exception:
        return False
    return True
