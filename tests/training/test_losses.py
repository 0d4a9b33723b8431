"""The losses, against their formulas."""

import pytest
import torch
from helpers import compose_config
from torch.nn import functional

from convformer import InputError, registry
from convformer.config.losses import LossConfig
from convformer.data.labels import IGNORE_INDEX
from convformer.training import losses

WEIGHTS = "loss.class_weights=[0.5,2,1]"


def create_loss(overrides="", class_count=3):
    return losses.create_loss(compose_config(*overrides.split()).loss, class_count)


@pytest.fixture
def batch():
    return 2 * torch.randn(2, 3, 8, 9, dtype=torch.float64), torch.randint(3, (2, 8, 9))


def compute_tversky(logits, mask, alpha=0.5, beta=0.5, weights=(1, 1)):
    indices = []
    for label in (1, 2):
        probabilities, is_label = logits.softmax(1)[:, label], mask == label
        true_positives = probabilities[is_label].sum()
        errors = alpha * probabilities[~is_label].sum() + beta * (1 - probabilities[is_label]).sum()
        indices.append(true_positives / (true_positives + errors))
    return 1 - (weights[0] * indices[0] + weights[1] * indices[1]) / sum(weights)


def compute_focal(logits, mask, gamma=0, weights=(1, 1, 1)):
    cross_entropy = functional.cross_entropy(logits, mask, reduction="none")
    pixel_weights = torch.tensor(weights)[mask]
    focal = (1 - (-cross_entropy).exp()) ** gamma * cross_entropy
    return (pixel_weights * focal).sum() / pixel_weights.sum()


@pytest.mark.parametrize(
    ("overrides", "compute_expected"),
    [
        ("", lambda *batch: functional.cross_entropy(*batch) + compute_tversky(*batch)),
        (
            f"loss.dice_weight=0 {WEIGHTS}",
            lambda *batch: functional.cross_entropy(*batch, torch.tensor([0.5, 2, 1]).double()),
        ),
        ("loss=focal", lambda *batch: compute_focal(*batch, 2)),
        (
            f"loss=focal loss.gamma=0.5 loss.dice_weight=3 {WEIGHTS}",
            lambda *batch: (
                compute_focal(*batch, 0.5, (0.5, 2, 1))
                + 3 * compute_tversky(*batch, weights=(2, 1))
            ),
        ),
        ("loss=tversky", lambda *batch: compute_tversky(*batch, 0.3, 0.7)),
        (
            f"loss=tversky loss.alpha=1 loss.cross_entropy_weight=2 {WEIGHTS}",
            lambda *batch: (
                compute_tversky(*batch, 1, 0.7, (2, 1)) + 2 * compute_focal(*batch, 0, (0.5, 2, 1))
            ),
        ),
    ],
)
def test_loss_and_gradient_match_formula(batch, overrides, compute_expected):
    logits = batch[0].requires_grad_()
    actual, expected = create_loss(overrides)(*batch), compute_expected(*batch)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = [torch.autograd.grad(value, logits)[0] for value in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("overrides", ["", "loss=focal loss.gamma=0.5", "loss=tversky"])
def test_saturated_logits_and_absent_classes_give_finite_gradients(overrides):
    logits = torch.tensor([200.0, 0, -200]).view(1, 3, 1, 1).repeat(1, 1, 4, 4).requires_grad_()
    value = create_loss(f"{overrides} {WEIGHTS}")(logits, torch.zeros(1, 4, 4, dtype=torch.int64))
    assert value.item() == pytest.approx(0, abs=2e-3)
    assert torch.autograd.grad(value, logits)[0].isfinite().all()


@pytest.mark.parametrize("name", ["dice_cross_entropy", "focal", "tversky"])
def test_loss_sums_in_float32_and_reads_no_tensor_on_host(name):
    loss = create_loss(f"loss={name} {WEIGHTS}")
    for dtype in (torch.float16, torch.bfloat16):
        logits, mask = torch.randn(4, 3, 256, 256).to(dtype), torch.randint(3, (4, 256, 256))
        with torch.autocast("cpu", dtype):
            actual = losses.apply_loss(loss, logits, mask)
        assert actual.item() == pytest.approx(loss(logits.double(), mask).item(), rel=1e-5)
    # A meta tensor has no values, so a host read would raise, as it does in a CUDA graph.
    assert loss.to("meta")(logits.to("meta"), mask.to("meta")).shape == ()


@pytest.mark.parametrize("weights", ["", WEIGHTS])
@pytest.mark.parametrize(
    "overrides", ["", "loss=focal loss.dice_weight=1", "loss=tversky loss.cross_entropy_weight=1"]
)
def test_ignored_pixels_count_as_absent(batch, overrides, weights):
    loss, logits, mask = create_loss(f"{overrides} {weights}"), batch[0].requires_grad_(), batch[1]
    is_ignored = torch.rand(mask.shape) < 0.7
    actual = loss(logits, mask.masked_fill(is_ignored, IGNORE_INDEX))
    expected = loss(logits.movedim(1, 0)[None, :, None, ~is_ignored], mask[None, None, ~is_ignored])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits)[0] for x in (actual, expected)))

    value = loss.to("meta")(logits.to("meta"), mask.to("meta"))  # raises on a host read
    assert value.shape == ()
    value = create_loss(f"{overrides} {weights}")(logits, torch.full_like(mask, IGNORE_INDEX))
    assert value.item() == pytest.approx(0, abs=2e-3)
    assert not torch.autograd.grad(value, logits)[0].any()


def test_plugin_must_declare_support_for_ignore_label(monkeypatch):
    monkeypatch.setattr(registry, "_plugins", {})

    @registry.register("loss", "derived")
    class DerivedLoss(losses.DiceCrossEntropyLoss):
        pass

    config = LossConfig(name="derived")
    assert isinstance(losses.create_loss(config, 3), DerivedLoss)
    with pytest.raises(InputError, match="ignore label, which the loss derived does not support"):
        losses.create_loss(config, 3, has_ignore_label=True)
    DerivedLoss.supports_ignore_label = True
    assert isinstance(losses.create_loss(config, 3, has_ignore_label=True), DerivedLoss)
    for name in ("dice_cross_entropy", "focal", "tversky"):
        losses.create_loss(compose_config(f"loss={name}").loss, 3, has_ignore_label=True)


@pytest.mark.parametrize("weights", ["[1,1]", "[1,2,3,4]", "[]"])
def test_class_weights_must_match_class_count(weights):
    with pytest.raises(InputError, match=r"loss\.class_weights has length \d, but the data has 3"):
        create_loss(f"loss.class_weights={weights}")


def test_plugin_with_parameters_or_without_reduction_is_refused(batch, monkeypatch):
    monkeypatch.setattr(registry, "_plugins", {})

    @registry.register("loss", "learned")
    class LearnedLoss(losses.Loss):
        def __init__(self):
            super().__init__()
            self.scale = torch.nn.Parameter(torch.ones(()))

    with pytest.raises(InputError, match="without trainable parameters"):
        losses.create_loss(LossConfig(name="learned"), 3)
    with pytest.raises(InputError, match=r"must return a scalar, not shape \(2, 8, 9\)"):
        losses.apply_loss(torch.nn.CrossEntropyLoss(reduction="none"), *batch)
