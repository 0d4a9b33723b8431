"""One optimization step. Precision, acceleration and DDP are applied here alone."""

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from convformer.acceleration.activation_checkpointing import measure_saved_bytes, preserve_buffers
from convformer.acceleration.apply import (
    AccelerationOptions,
    apply_acceleration,
    remove_compilation,
)
from convformer.acceleration.cuda_graph import CudaGraphRunner
from convformer.acceleration.plan import ExecutionPlan, create_autocast, select_plan
from convformer.config.schema import TrainerConfig
from convformer.errors import summarize_exception
from convformer.models.build import ModelSpec
from convformer.models.seam import Backbone
from convformer.runtime.devices import convert_to_batch
from convformer.runtime.distributed import DistributedContext
from convformer.training.average import WeightAverager
from convformer.training.losses import Loss, Objective
from convformer.training.optimizers import create_optimizers, load_optimizer_states

MAX_MEMORY_FRACTION = 0.7  # of a GPU's memory; the rest is for gradients in flight and validation
PARAMETER_COPY_COUNT = 5  # the weight, its gradient, Adam's two moments and the moving average


class TrainStep:
    """The optimizers and the execution plan of one model.

    Args:
        model: It is moved and accelerated in place, and keeps its `state_dict` keys.
        spec: The model's spec.
        trainer: The settings.
        context: The device and the processes.
        step_count: The length of the run, which decides whether compilation pays.
        loss: Defaults to the paper's. It is moved in place.

    Raises:
        InputError: If `graph`, `triton` or `compile` is true and cannot work.
    """

    def __init__(
        self,
        model: Backbone,
        spec: ModelSpec,
        trainer: TrainerConfig,
        context: DistributedContext,
        step_count: int,
        loss: Loss | None = None,
    ) -> None:
        self.device, self._model = context.device, model
        self._accumulation_steps = trainer.accumulation_steps
        if self.device.type == "cuda" and context.world_size > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(model)
        model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.objective: nn.Module = Objective(model, loss).to(self.device)
        self.plan: ExecutionPlan = select_plan(
            self.objective,
            self.device,
            precision=trainer.precision,
            graph=trainer.graph,
            triton=trainer.triton,
            compile=trainer.compile,
            step_count=step_count,
            process_count=context.world_size,
        )
        apply_acceleration(model, AccelerationOptions(triton=self.plan.triton))
        self.average = WeightAverager(model, trainer.average) if trainer.average else None
        self.evaluation_model = self.average.model if self.average else model
        self._graph = CudaGraphRunner(self.device) if self.plan.graph else None
        with self._graph.use_capture_stream() if self._graph else nullcontext():
            self._complete_plan(spec, trainer, context)
        if context.world_size > 1:
            self.objective = DistributedDataParallel(self.objective)
        self.optimizers = create_optimizers(model, spec, trainer)
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=self.plan.precision == "float16"
        )
        self._learning_rate = torch.zeros((), device=self.device)

    def train_batch(self, images: Tensor, masks: Tensor, learning_rate: float) -> Tensor:
        """Train on images (B, H, W, C) and masks (B, H, W). The loss stays on the device."""
        # Autotuning pays for the step's single shape, but not for the batch sizes of inference.
        torch.backends.cudnn.benchmark = True
        if self._graph:
            self._learning_rate.fill_(learning_rate)
            loss = self._graph.run_function(
                partial(self._update_weights, self._learning_rate), images, masks
            )
        else:
            loss = self._update_weights(learning_rate, images, masks)
        torch.backends.cudnn.benchmark = False
        if self.average:
            self.average.update_average()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The entries of last.pt besides the model and the history."""
        states = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        if self.average:
            states["average"] = self.average.state_dict()
        return states | {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, checkpoint: dict[str, Any]) -> None:
        """Restore a result of `state_dict`."""
        load_optimizer_states(self._model, self.optimizers, checkpoint)
        if self.average:
            self.average.load_state_dict(checkpoint["average"])
        if checkpoint["scaler"]:  # empty unless the run was in float16
            self.scaler.load_state_dict(checkpoint["scaler"])

    def _compute_loss(self, images: Tensor, masks: Tensor) -> Tensor:
        with create_autocast(self.plan.precision, self.device):
            masks = masks.to(self.device, non_blocking=True)
            return self.objective(convert_to_batch(images, self.device), masks)

    def _update_weights(
        self, learning_rate: float | Tensor, images: Tensor, masks: Tensor
    ) -> Tensor:
        is_capturing = self.plan.graph and torch.cuda.is_current_stream_capturing()
        for optimizer in self.optimizers.values():
            (group,) = optimizer.param_groups
            group.update(lr=learning_rate * group.get("rate_factor", 1), capturable=is_capturing)
            optimizer.zero_grad()
        loss = self._accumulate_gradients(images, masks)
        for optimizer in self.optimizers.values():
            self.scaler.step(optimizer)
        self.scaler.update()
        return loss

    def _accumulate_gradients(self, images: Tensor, masks: Tensor) -> Tensor:
        """Backpropagate the mean loss of the micro-batches, and return it."""
        count, losses = self._accumulation_steps, []
        for index, batch in enumerate(zip(images.chunk(count), masks.chunk(count), strict=True), 1):
            with ExitStack() as stack:
                if index < count and isinstance(self.objective, DistributedDataParallel):
                    stack.enter_context(self.objective.no_sync())
                loss = self._compute_loss(*batch) / count
                self.scaler.scale(loss).backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def _complete_plan(
        self, spec: ModelSpec, trainer: TrainerConfig, context: DistributedContext
    ) -> None:
        """Decide the parts that need a trial on a synthetic batch, and apply the plan."""
        batch_size = trainer.micro_batch_size // context.world_size
        images = torch.rand(batch_size, spec.image_size, spec.image_size, spec.channels)
        masks = torch.zeros(images.shape[:3], dtype=torch.uint8)
        # All processes must agree, because a recomputed SyncBatchNorm communicates again.
        votes = torch.tensor(float(self._requires_recomputation(images, masks)), device=self.device)
        self.plan = replace(self.plan, recompute=context.reduce_mean(votes) > 0)
        apply_acceleration(self._model, self.plan)
        if self.plan.compile and (cause := self._try_compilation(images, masks)):
            self.plan = self.plan.drop_part("compile", trainer.compile, cause)
            remove_compilation(self._model)

    def _requires_recomputation(self, images: Tensor, masks: Tensor) -> bool:
        """Whether the activations exceed the GPU's budget. A CPU's memory is always economized."""
        if self.device.type != "cuda":
            return True
        self.objective.eval()
        saved_bytes = measure_saved_bytes(partial(self._compute_loss, images, masks))
        self.objective.train()
        parameter_bytes = sum(parameter.nbytes for parameter in self.objective.parameters())
        available_bytes = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        required_bytes = saved_bytes + PARAMETER_COPY_COUNT * parameter_bytes
        return required_bytes > MAX_MEMORY_FRACTION * available_bytes

    def _try_compilation(self, images: Tensor, masks: Tensor) -> str | None:
        """Compile by a forward and a backward pass that change no state. Returns any failure."""
        torch.backends.cudnn.benchmark = True
        try:
            with preserve_buffers(self.objective):
                self._compute_loss(images, masks).backward()
        except torch._dynamo.exc.TorchDynamoException as error:
            return f"torch.compile failed ({summarize_exception(error)})"
        finally:
            torch.backends.cudnn.benchmark = False
            self.objective.zero_grad()
        return None
