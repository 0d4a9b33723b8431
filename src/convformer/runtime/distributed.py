"""The processes that share one run under torchrun."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from convformer.runtime.devices import select_device
from convformer.runtime.environment import get_local_rank, get_world_size

Value = TypeVar("Value")

TIMEOUT = timedelta(hours=2)  # the other processes wait while the main process validates


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank, and the number of processes."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Only the main process validates, scores and writes."""
        return self.rank == 0

    def reduce_mean(self, value: Tensor) -> float:
        """The mean of a scalar over the processes. It overwrites `value`."""
        if self.world_size > 1:
            distributed.all_reduce(value)
        return value.item() / self.world_size

    def broadcast_object(self, value: Value) -> Value:
        """The main process's `value`, in every process."""
        objects: list[Any] = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(objects)
        return objects[0]


@contextmanager
def init_distributed_context(device_name: str) -> Iterator[DistributedContext]:
    """Select this process's device, and under torchrun join the process group."""
    device, world_size = select_device(device_name), get_world_size()
    if device.type == "cuda":
        device = select_device(f"cuda:{get_local_rank() if world_size > 1 else device.index or 0}")
        torch.cuda.set_device(device)
    if world_size == 1:
        yield DistributedContext(device)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    try:
        yield DistributedContext(device, distributed.get_rank(), world_size)
    finally:
        distributed.destroy_process_group()
