"""Resolving the `auto` settings: the optimizations that a run uses, and why others are off."""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import nn

from convformer.acceleration.apply import (
    AccelerationOptions,
    find_compilation_regions,
    find_plugin_layer,
)
from convformer.errors import InputError
from convformer.models.fixes.convformer import WindowedCosine
from convformer.ops.dispatch import find_triton_problem

Setting = bool | Literal["auto"]

MIN_COMPILED_STEP_COUNT = 5000  # about where the steps' savings equal the compilation time
PART_NAMES = {
    "graph": "CUDA graph",
    "triton": "fused CSA kernel",
    "compile": "per-block compilation",
    "recompute": "activation recomputation",
}


@dataclass(frozen=True, kw_only=True)
class ExecutionPlan(AccelerationOptions):
    """How a run computes. It changes the results only by rounding.

    Attributes:
        precision: The name of the autocast dtype; "float32" disables autocast.
        graph: Whether each step is replayed as one CUDA graph.
        dropped: The cause, by setting, for each `auto` part that is off on a GPU.
    """

    precision: str
    graph: bool = False
    dropped: dict[str, str] = field(default_factory=dict)

    def drop_part(self, part: str, setting: Setting, cause: str) -> "ExecutionPlan":
        """Turn off a part that cannot work, or raise `InputError` if `setting` requires it."""
        if setting is True:
            raise InputError(f"trainer.{part}=true cannot work: {cause}. Set trainer.{part}=auto.")
        return replace(self, **{part: False}, dropped=self.dropped | {part: cause})  # type: ignore[arg-type]

    def format_summary(self) -> str:
        """One line for the chosen path, and one for each dropped part."""
        parts = [name for part, name in PART_NAMES.items() if getattr(self, part)]
        lines = [f"No {PART_NAMES[part]}: {cause}." for part, cause in self.dropped.items()]
        return "\n".join([f"Execution path: {', '.join([self.precision, *parts])}", *lines])


def select_precision(setting: str, device: torch.device) -> str:
    """Resolve `trainer.precision`. `auto` is bfloat16 wherever the hardware computes in it."""
    if setting != "auto":
        return setting
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(False) else "float16"
    has_bfloat16 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if has_bfloat16 else "float32"


def create_autocast(precision: str, device: torch.device) -> torch.autocast:
    """The autocast context for a resolved precision."""
    enabled = precision != "float32"
    # A cached cast would be captured into a CUDA graph as a constant.
    return torch.autocast(
        device.type, getattr(torch, precision) if enabled else None, enabled, False
    )


def select_plan(
    model: nn.Module,
    device: torch.device,
    *,
    precision: str,
    graph: Setting,
    triton: Setting,
    compile: Setting,
    step_count: int,
    process_count: int,
) -> ExecutionPlan:
    """Resolve the trainer's settings for a run of `step_count` steps.

    Raises:
        InputError: If a part that is set to true cannot work.
    """
    is_cuda, precision = device.type == "cuda", select_precision(precision, device)
    settings = {"graph": graph, "triton": triton, "compile": compile}
    if is_cuda and not any(isinstance(module, WindowedCosine) for module in model.modules()):
        settings["triton"] = False
    enabled = {part: is_cuda if value == "auto" else value for part, value in settings.items()}
    plan = ExecutionPlan(precision=precision, **enabled)  # type: ignore[arg-type]
    for part in (part for part in settings if enabled[part]):
        cause = _find_blocker(part, device, precision, process_count)
        if not cause and settings[part] == "auto":
            cause = _find_objection(part, model, step_count)
        if cause:
            plan = plan.drop_part(part, settings[part], cause)
    return plan


def _find_blocker(
    part: str, device: torch.device, precision: str, process_count: int
) -> str | None:
    """The reason why this part cannot work."""
    if part != "graph":
        return None if (part, device.type) == ("compile", "cpu") else find_triton_problem(device)
    if device.type != "cuda":
        return "it needs a GPU"
    if process_count > 1:
        return "under torchrun, the processes synchronize on the host within each step"
    if precision == "float16":
        return "float16's loss scaling reads the gradients on the host within each step"
    return None


def _find_objection(part: str, model: nn.Module, step_count: int) -> str | None:
    """The reason why `auto` leaves off a part that `true` would turn on."""
    if part == "graph" and (layer := find_plugin_layer(model)):
        return f"the plugin layer {layer} might branch in Python (trainer.graph=true overrides)"
    if part == "compile" and (layer := find_plugin_layer(*find_compilation_regions(model))):
        return f"a block has the plugin layer {layer} (trainer.compile=true overrides)"
    if part == "compile" and step_count < MIN_COMPILED_STEP_COUNT:
        return f"{step_count} steps do not repay it, as {MIN_COMPILED_STEP_COUNT} would"
    return None
