"""The conditions under which each kernel applies."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from convformer.errors import summarize_exception

MIN_TRITON_CAPABILITY = (8, 0)


def requires_standard_operators(x: Tensor) -> bool:
    """Whether an exporter or the FLOP counter is tracing, and needs the plain formula."""
    is_exporting = not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()
    return is_exporting or x.is_meta or torch.jit.is_tracing()


def is_traced(x: Tensor) -> bool:
    """Whether a compiler, an exporter or the FLOP counter is tracing."""
    return torch.compiler.is_compiling() or requires_standard_operators(x)


def is_eager_cpu(x: Tensor) -> bool:
    """Whether `x` is computed on the CPU, one operator at a time."""
    return not is_traced(x) and x.is_cpu


def is_full_precision_cpu(x: Tensor) -> bool:
    """Whether `x` is computed eagerly on the CPU, in float32 or float64 and without autocast."""
    return (
        is_eager_cpu(x)
        and x.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
    )


def get_tile_element_count(x: Tensor) -> int:
    """The size of one attention tile: it fits a CPU's cache, or saturates a GPU."""
    return 2**20 if x.is_cpu else 2**25


def promote_to_float32(x: Tensor) -> Tensor:
    """Convert half-precision tensors to float32, and return wider ones unchanged."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def disable_autocast(x: Tensor) -> AbstractContextManager[object]:
    """A context in which operators on the device of `x` keep their operands' precision."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


@cache
def find_triton_problem(device: torch.device) -> str | None:
    """The reason why Triton kernels cannot run on `device`, or None if they can."""
    if device.type != "cuda" or torch.version.hip:
        return "it needs an NVIDIA GPU"
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < MIN_TRITON_CAPABILITY:
        return f"Triton needs compute capability 8.0, and this GPU has {major}.{minor}"
    try:
        import_module("convformer.ops.triton_probe").launch_probe_kernel(device)
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    except Exception as error:  # the C compiler, ptxas and the driver each raise their own type
        return f"Triton cannot build a kernel ({summarize_exception(error)})"
    return None
