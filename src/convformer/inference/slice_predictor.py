"""Class probabilities for preprocessed slices: the one inference path of every command."""

import threading
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from convformer.acceleration.apply import find_plugin_layer
from convformer.acceleration.cuda_graph import CudaGraphRunner
from convformer.acceleration.freezing import freeze_model
from convformer.acceleration.plan import create_autocast
from convformer.inference.tta import predict_with_tta
from convformer.runtime.devices import convert_to_batch

BATCH_PIXEL_COUNT = 2**18  # 4 slices at paper scale, and 16 at compact scale
GPU_BYTES_PER_BATCH = 2**33  # a GPU takes one such batch for each 8 GiB of its memory
MAX_GPU_BATCH_COUNT = 4


class SlicePredictor:
    """Runs an eval-mode model in batches. It follows in-place changes to the model's weights."""

    def __init__(self, model: nn.Module, image_size: int, precision: str, graph: bool) -> None:
        """`precision` names the autocast dtype, and `graph` replays batches as CUDA graphs."""
        self.model, self.precision = model, precision
        self.device = next(model.parameters(), torch.empty(0)).device
        batch_count = 1
        if self.device.type == "cuda":
            memory_bytes = torch.cuda.get_device_properties(self.device).total_memory
            batch_count = min(MAX_GPU_BATCH_COUNT, max(1, memory_bytes // GPU_BYTES_PER_BATCH))
        self.batch_size = max(1, batch_count * BATCH_PIXEL_COUNT // image_size**2)
        self._graph = CudaGraphRunner(self.device) if graph else None
        self._lock = threading.Lock()  # a graph has one set of input buffers

    @classmethod
    def for_constant_weights(cls, model: nn.Module, image_size: int) -> "SlicePredictor":
        """The predictor of `convformer predict`. It does not follow changes to `model`.

        On a GPU it computes in float16, which has the mantissa of cuDNN's default, TF32.
        """
        is_cuda = next(model.parameters()).is_cuda
        precision = "float16" if is_cuda else "float32"
        graph = is_cuda and not find_plugin_layer(model)
        return cls(freeze_model(model), image_size, precision, graph)

    @torch.no_grad()
    def predict_slices(self, images: np.ndarray, tta: bool = False) -> np.ndarray:
        """(slices, size, size, channels) -> (slices, size, size, classes), in float32."""
        outputs = []
        for batch in torch.from_numpy(images).split(self.batch_size):
            batch = batch.to(self.device)
            predict = self._predict_without_overflow
            output = predict_with_tta(predict, batch) if tta else predict(batch)
            outputs.append(output.contiguous().cpu())
        return torch.cat(outputs).numpy()

    @torch.no_grad()
    def predict_batch(self, images: Tensor) -> Tensor:
        """As `predict_slices` for at most `batch_size` images. The result stays on the device."""
        compute = partial(self._compute_probabilities, self.precision)
        if not self._graph:
            return compute(images)
        # Rounding the size up by less than a third leaves few shapes to capture.
        multiple = 1 << max(0, (len(images) - 1).bit_length() - 2)
        padding_count = min(-len(images) % multiple, self.batch_size - len(images))
        padded = torch.cat([images, images[:padding_count]]) if padding_count > 0 else images
        with self._lock:
            return self._graph.run_function(compute, padded)[: len(images)]

    def _predict_without_overflow(self, images: Tensor) -> Tensor:
        probabilities = self.predict_batch(images)
        if self.precision == "float16" and not probabilities.isfinite().all():
            return self._compute_probabilities("float32", images)
        return probabilities

    def _compute_probabilities(self, precision: str, images: Tensor) -> Tensor:
        with create_autocast(precision, self.device):
            logits = self.model(convert_to_batch(images, self.device))
        return logits.float().contiguous().softmax(1).permute(0, 2, 3, 1)
