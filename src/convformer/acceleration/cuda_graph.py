"""CUDA graphs. Launched from Python one by one, a model's kernels leave the GPU idle."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from convformer.errors import InputError, summarize_exception


@dataclass
class _Capture:
    inputs: list[Tensor]
    graph: torch.cuda.CUDAGraph
    output: Tensor | None = None


class CudaGraphRunner:
    """Runs one function as a CUDA graph for each input shape.

    The first call with a shape runs eagerly, and the second captures the graph. The graphs share
    one memory pool, so calls must not overlap.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._captures: dict[tuple[torch.Size, ...], _Capture] = {}

    def run_function(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Return `function(*inputs)`, with the inputs copied to the device."""
        shapes = tuple(x.shape for x in inputs)
        with torch.cuda.device(self.device):
            if shapes not in self._captures:
                static_inputs = [x.to(self.device, copy=True) for x in inputs]
                with self.use_capture_stream():  # autotuning and compilation precede the capture
                    output = function(*static_inputs)
                self._captures[shapes] = _Capture(static_inputs, torch.cuda.CUDAGraph())
                return output.clone()
            capture = self._captures[shapes]
            for static_input, x in zip(capture.inputs, inputs, strict=True):
                static_input.copy_(x, non_blocking=True)
            if capture.output is None:
                capture.output = self._capture_graph(function, capture)
            capture.graph.replay()
            return capture.output.clone()

    def _capture_graph(self, function: Callable[..., Tensor], capture: _Capture) -> Tensor:
        try:
            # "thread_local" lets the data loader's thread pin memory during the capture.
            with torch.cuda.graph(capture.graph, self._pool, self._stream, "thread_local"):
                return function(*capture.inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise InputError(
                f"The model cannot be captured as a CUDA graph ({summarize_exception(error)}). "
                "A layer probably reads a tensor on the host. Set trainer.graph=false."
            ) from error

    @contextmanager
    def use_capture_stream(self) -> Iterator[None]:
        """Run eagerly on the stream of the captures.

        Every earlier pass with gradients must use it. A parameter's gradient accumulator keeps the
        stream on which it was created, and a capture fails if that is the default stream.
        """
        torch.cuda.synchronize(self.device)
        with torch.cuda.stream(self._stream):
            yield
        torch.cuda.synchronize(self.device)
