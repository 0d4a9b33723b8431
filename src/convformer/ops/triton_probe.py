"""A minimal Triton kernel. Launching it needs all that the others need, such as a C compiler."""

import torch
import triton
import triton.language as tl

# mypy: allow-untyped-defs


@triton.jit
def _store_one(output):
    tl.store(output, 1.0)


def launch_probe_kernel(device: torch.device) -> None:
    """Compile and launch the kernel on `device`. Triton's exceptions propagate."""
    with torch.cuda.device(device):
        _store_one[(1,)](torch.empty(1, device=device))
