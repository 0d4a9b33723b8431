"""Timing the training step and inference on synthetic batches."""

import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from convformer.config.schema import RunConfig
from convformer.inference.slice_predictor import SlicePredictor
from convformer.models.build import build_model, count_parameters_and_flops, create_model_spec
from convformer.runtime.devices import describe_device, reuse_freed_memory
from convformer.runtime.distributed import init_distributed_context
from convformer.training.losses import create_loss
from convformer.training.train_step import TrainStep


def run_benchmark(config: RunConfig) -> dict[str, Any]:
    """Measure median times after a warm-up, and the peak memory of the process or of the GPU."""
    reuse_freed_memory()
    trainer, bench, size = config.trainer, config.bench, config.scale.image_size
    spec = create_model_spec(config, bench.channels, bench.classes)
    with init_distributed_context(trainer.device) as context:
        model = build_model(spec)
        step_count = trainer.epochs * trainer.count_epoch_steps(bench.slices)
        loss = create_loss(config.loss, spec.classes)
        train_step = TrainStep(model, spec, trainer, context, step_count, loss)
        plan = train_step.plan
        images = torch.rand(trainer.batch_size // context.world_size, size, size, spec.channels)
        masks = torch.randint(spec.classes, images.shape[:3], dtype=torch.uint8)
        if context.device.type == "cuda":  # as the data loader delivers them
            images, masks = images.pin_memory(), masks.pin_memory()
        measure_seconds = partial(
            _measure_median_seconds, count=bench.steps, warm_up_count=1 + plan.graph
        )
        train_seconds = measure_seconds(
            partial(train_step.train_batch, images, masks, trainer.learning_rate)
        )
        # As in a run, the training state is freed before the model predicts.
        del train_step
        model.zero_grad()
        predictor = SlicePredictor.for_constant_weights(model, size)
        inference_seconds = measure_seconds(lambda: predictor.predict_batch(images).sum())
    if context.device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated(context.device)
    else:
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak_bytes *= 1 if sys.platform == "darwin" else 1024
    parameters, flops = count_parameters_and_flops(spec)
    return {
        **{group: getattr(config, group).name for group in ("backbone", "fix", "scale")},
        "device": describe_device(context.device),
        **asdict(plan),
        "parameters": parameters,
        "flops": flops,
        "train_step_s": train_seconds,
        "infer_step_s": inference_seconds,
        "peak_memory_gb": peak_bytes / 2**30,
    }


def _measure_median_seconds(
    function: Callable[[], torch.Tensor], count: int, warm_up_count: int
) -> float:
    durations = []
    for _ in range(warm_up_count + count):
        start_time = time.perf_counter()
        function().item()  # waits for a GPU
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[warm_up_count:])
