"""The losses. Each is computed over the whole batch, also when processes share it."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, distributed, nn
from typing_extensions import override

from convformer.config.losses import LossConfig
from convformer.data.labels import IGNORE_INDEX
from convformer.errors import InputError
from convformer.models.seam import Backbone
from convformer.ops.dispatch import disable_autocast, promote_to_float32
from convformer.registry import load_component

SMOOTHING = 1e-5
PIXEL_AXES = (0, 2, 3)
MIN_FOCAL_BASE = 1e-8  # with gamma < 1, the derivative of (1 - p)^gamma is infinite at p = 1


class Loss(nn.Module):
    """Base class of losses, constructed as `cls(**config)` from the keys of a config file.

    A loss has no trainable parameters. Its constant tensors must be buffers, to follow the device.

    Attributes:
        supports_ignore_label: Whether `forward` excludes the pixels whose mask is `IGNORE_INDEX`,
            and is finite if all are. Subclasses do not inherit it, since they may add terms.
    """

    supports_ignore_label: ClassVar[bool] = False

    def __init__(self) -> None:  # without nn.Module's **kwargs, so that unknown keys are refused
        super().__init__()

    def forward(self, logits: Tensor, mask: Tensor) -> Tensor:
        """Return the scalar loss. Autocast is disabled.

        Under torchrun the gradients of the processes are averaged, which is exact for a mean over
        pixels or slices. A ratio of sums over the batch needs `sum_over_processes`.

        Args:
            logits: (B, classes, H, W) in float32. Class 0 is the background.
            mask: (B, H, W) int64 class indices, or `IGNORE_INDEX` if `supports_ignore_label`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(logits, mask).")


class _WeightedLoss(Loss):
    class_weights: Tensor | None

    def __init__(self, class_weights: Sequence[float] | None) -> None:
        super().__init__()
        weights = None
        if class_weights and len(set(class_weights)) > 1:  # equal weights cancel
            weights = torch.tensor(class_weights, dtype=torch.float32)
        self.register_buffer("class_weights", weights, persistent=False)


class DiceCrossEntropyLoss(_WeightedLoss):
    """The paper's loss: cross-entropy plus `dice_weight` times the Dice loss."""

    supports_ignore_label = True

    def __init__(
        self, dice_weight: float = 1, class_weights: Sequence[float] | None = None
    ) -> None:
        super().__init__(class_weights)
        self.dice_weight = dice_weight

    @override
    def forward(self, logits: Tensor, mask: Tensor) -> Tensor:
        return compute_dice_cross_entropy(logits, mask, self.dice_weight, self.class_weights)


class FocalLoss(_WeightedLoss):
    """The mean of -(1 - p)^gamma·log p (Lin et al., 2017), plus `dice_weight` times Dice loss."""

    supports_ignore_label = True

    def __init__(
        self, gamma: float, dice_weight: float, class_weights: Sequence[float] | None
    ) -> None:
        super().__init__(class_weights)
        self.gamma, self.dice_weight = gamma, dice_weight

    @override
    def forward(self, logits: Tensor, mask: Tensor) -> Tensor:
        log_probabilities, target = _encode_classes(logits, mask)
        factors = (1 - log_probabilities.exp()).clamp(min=MIN_FOCAL_BASE) ** self.gamma
        focal = -_average_true_class(factors * log_probabilities, target, self.class_weights)
        if not self.dice_weight:
            return focal
        dice = _compute_tversky_loss(log_probabilities, target, self.class_weights)
        return focal + self.dice_weight * dice


class TverskyLoss(_WeightedLoss):
    """1 - TP / (TP + alpha·FP + beta·FN) (Salehi et al., 2017), plus a weighted cross-entropy."""

    supports_ignore_label = True

    def __init__(
        self,
        alpha: float,
        beta: float,
        cross_entropy_weight: float,
        class_weights: Sequence[float] | None,
    ) -> None:
        super().__init__(class_weights)
        self.alpha, self.beta, self.cross_entropy_weight = alpha, beta, cross_entropy_weight

    @override
    def forward(self, logits: Tensor, mask: Tensor) -> Tensor:
        terms = (*_encode_classes(logits, mask), self.class_weights)
        tversky = _compute_tversky_loss(*terms, self.alpha, self.beta)
        if not self.cross_entropy_weight:
            return tversky
        return tversky - self.cross_entropy_weight * _average_true_class(*terms)


class Objective(nn.Module):
    """A model with its loss, by default the paper's, so that DDP covers every supervised output."""

    def __init__(self, model: Backbone, loss: Loss | None = None) -> None:
        super().__init__()
        self.model, self.loss = model, DiceCrossEntropyLoss() if loss is None else loss

    def forward(self, image: Tensor, mask: Tensor) -> Tensor:
        """The weighted sum of the losses, for images (B, C, H, W) and class indices (B, H, W)."""
        outputs = self.model.compute_supervised_logits(image)
        losses = [weight * apply_loss(self.loss, logits, mask) for weight, logits in outputs]
        return torch.stack(losses).sum()


def create_loss(config: LossConfig, class_count: int, has_ignore_label: bool = False) -> Loss:
    """Build the loss for data with `class_count` classes, including the background.

    Raises:
        InputError: If `class_weights` has another length, if the loss has trainable parameters,
            or if the data has an ignore label that the loss does not support.
    """
    config.check_class_count(class_count)
    loss = load_component("loss", config.name)(**config.to_dict("name"))
    if not isinstance(loss, nn.Module) or any(p.requires_grad for p in loss.parameters()):
        raise InputError(
            f"The loss {config.name} must be a subclass of {__name__}.Loss without trainable "
            "parameters, which would be neither optimized nor saved."
        )
    if has_ignore_label and not vars(type(loss)).get("supports_ignore_label"):
        raise InputError(
            f"The data has an ignore label, which the loss {config.name} does not support. Use a "
            f"built-in loss, or exclude the pixels with mask == {IGNORE_INDEX} in "
            f"{type(loss).__name__}.forward and set supports_ignore_label = True in that class."
        )
    return loss  # type: ignore[return-value]


def apply_loss(loss: Loss, logits: Tensor, mask: Tensor) -> Tensor:
    """Call `loss` with the dtypes that `Loss.forward` documents, and without autocast."""
    with disable_autocast(logits):
        value = loss(promote_to_float32(logits.contiguous()), mask.long())
    if value.ndim:
        raise InputError(
            f"{type(loss).__name__}.forward must return a scalar, not shape {tuple(value.shape)}."
        )
    return value


def sum_over_processes(sums: Tensor) -> Tensor:
    """Differentiably add a tensor over the processes that share a training batch.

    With gradients disabled it returns `sums`, because the main process validates alone.
    """
    if not (distributed.is_initialized() and torch.is_grad_enabled()):
        return sums
    global_sums = sums.detach().clone()
    distributed.all_reduce(global_sums)
    # DDP averages the processes' gradients, but these terms must be summed.
    return global_sums + distributed.get_world_size() * (sums - sums.detach())


def compute_dice_cross_entropy(
    logits: Tensor, mask: Tensor, dice_weight: float = 1, class_weights: Tensor | None = None
) -> Tensor:
    """The loss of logits (B, classes, H, W) for class indices (B, H, W), in at least float32."""
    terms = (*_encode_classes(logits, mask), class_weights)
    return dice_weight * _compute_tversky_loss(*terms) - _average_true_class(*terms)


class _Target(NamedTuple):
    one_hot: Tensor  # (B, classes, H, W); 0 for every class at an ignored pixel
    is_annotated: Tensor  # (B, 1, H, W), boolean


def _encode_classes(logits: Tensor, mask: Tensor) -> tuple[Tensor, _Target]:
    """The log-probabilities, (B, classes, H, W), and the encoded mask."""
    log_probabilities = promote_to_float32(logits.contiguous()).log_softmax(1)
    classes = torch.arange(logits.shape[1], dtype=mask.dtype, device=logits.device)
    one_hot = (mask[:, None] == classes[:, None, None]).to(log_probabilities.dtype)
    return log_probabilities, _Target(one_hot, mask[:, None] != IGNORE_INDEX)


def _average_true_class(values: Tensor, target: _Target, class_weights: Tensor | None) -> Tensor:
    """The mean of the true class's value over annotated pixels, weighted by class; 0 if none."""
    one_hot, is_annotated = target
    if class_weights is None:
        pixel_count, local_count = is_annotated.numel(), is_annotated.count_nonzero()
        counts = sum_over_processes(torch.stack([local_count, pixel_count - local_count]))
        # Exactly 1 if no pixel is ignored, so that it adds no rounding error.
        scale = counts.sum().to(values.dtype) / counts[0].clamp(min=1)
        return (values * one_hot).sum() / pixel_count * scale
    sums = torch.stack([(values * one_hot).sum(PIXEL_AXES), one_hot.sum(PIXEL_AXES)])
    sums = sum_over_processes((sums * class_weights).sum(1))
    return sums[0] / (sums[1] + (sums[1] == 0))


def _compute_tversky_loss(
    log_probabilities: Tensor,
    target: _Target,
    class_weights: Tensor | None,
    alpha: float = 0.5,
    beta: float = 0.5,
) -> Tensor:
    """1 minus the weighted mean index of the foreground classes. The defaults give Dice."""
    one_hot, is_annotated = target
    probabilities = log_probabilities.exp() * is_annotated.to(one_hot.dtype)
    overlaps = (probabilities * one_hot).sum(PIXEL_AXES)
    # TP + alpha·FP + beta·FN, where FP = Σp - TP and FN = Σy - TP.
    totals = alpha * probabilities.sum(PIXEL_AXES) + beta * one_hot.sum(PIXEL_AXES)
    sums = sum_over_processes(torch.stack([overlaps, totals + (1 - alpha - beta) * overlaps]))
    indices = ((2 * sums[0] + SMOOTHING) / (2 * sums[1] + SMOOTHING + 1e-8))[1:]
    if class_weights is None:
        return 1 - indices.mean()
    return 1 - (indices * class_weights[1:]).sum() / class_weights[1:].sum()
