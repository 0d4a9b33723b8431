"""The entry point of the `convformer` process."""

import gc
import os
import platform
import sys
from collections.abc import Sequence

# glibc's per-thread cache keeps the fragments that aligning a tensor splits off. They stop freed
# tensors from merging, so the heap grows to twice the live data. Only the environment disables it.
MALLOC_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"


def run_program(command: Sequence[str] = ()) -> int:
    """Run `command` with the process's arguments, after restarting it once with `MALLOC_TUNABLES`.

    A process that is being debugged, or whose user has set `GLIBC_TUNABLES`, is not restarted.
    """
    is_glibc = platform.libc_ver()[0] == "glibc"
    if is_glibc and "GLIBC_TUNABLES" not in os.environ and sys.gettrace() is None:
        environment = os.environ | {"GLIBC_TUNABLES": MALLOC_TUNABLES}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    from convformer.cli.main import main  # after the restart, which would repeat the import

    status = main([*command, *sys.argv[1:]])
    gc.freeze()  # or the interpreter's exit would traverse every imported object
    return status
