import pytest
import timm
import torch
from helpers import create_overrides, create_spec, create_train_step, train_run

import convformer
from convformer.errors import InputError
from convformer.models.backbones.timm_encoder import TimmEncoder
from convformer.models.build import build_model

NAME = "test_resnet.r160_in1k"
OVERRIDES = ("backbone=hourglass", f"backbone.timm_encoder={NAME}")


def save_random_weights(name, path):
    network = timm.create_model(name).eval()
    torch.save(network.state_dict(), path)
    return network


@pytest.mark.parametrize(
    ("name", "mean", "std"),
    [(NAME, 0.5, 0.5), ("convnext_atto.d2_in1k", [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])],
)
def test_features_are_the_classifiers_on_normalized_input(name, mean, std, tmp_path):
    network = save_random_weights(name, tmp_path / "weights.pth")
    encoder, image = TimmEncoder(name, [4, 6]).eval(), torch.rand(2, 3, 64, 64)
    encoder.load_pretrained(str(tmp_path / "weights.pth"))
    *skips, last = encoder(image)
    normalized = ((image.movedim(1, -1) - torch.tensor(mean)) / torch.tensor(std)).movedim(-1, 1)
    torch.testing.assert_close(last, network.forward_features(normalized))
    assert [x.shape for x in skips] == [(2, 4, 8, 8), (2, 6, 4, 4)]


@pytest.mark.parametrize(
    ("override", "channels", "message"),
    [
        ("backbone.timm_encoder=no_such_network", 3, "must be a model of timm"),
        ("backbone.timm_encoder=vit_tiny_patch16_224", 3, r"strides \[16, 16, 16\]"),
        ("backbone.widths=[8,8,8,8,8]", 3, "needs 6 feature maps"),
        ("scale.image_size=48", 3, "multiple of 32"),
        ("seed=0", 2, "1 or 3 channels"),
    ],
)
def test_unsuitable_settings_are_refused(override, channels, message):
    with pytest.raises(InputError, match=message):
        build_model(create_spec("scale=tiny", *OVERRIDES, override, channels=channels))


def test_weights_of_another_network_are_refused(tmp_path):
    save_random_weights("test_convnext", tmp_path / "weights.pth")
    with pytest.raises(InputError, match="Cannot load the pretrained weights"):
        TimmEncoder(NAME, [4]).load_pretrained(str(tmp_path / "weights.pth"))


def test_muon_recipe_moves_the_encoder_at_a_lower_rate():
    """Adam's first step changes a weight by the learning rate."""
    model, step = create_train_step(*OVERRIDES, "recipe=best", "trainer.precision=float32")
    weights = model.timm_encoder.network.layer4[0].bn2.bias, model.classify.weight
    initial_weights = [weight.detach().clone() for weight in weights]
    step.train_batch(torch.rand(2, 64, 64, 1), torch.ones(2, 64, 64, dtype=torch.uint8), 0.01)
    changes = [(a - b).abs().max().item() for a, b in zip(weights, initial_weights, strict=True)]
    assert changes == pytest.approx([3e-4, 0.01], rel=0.01)


def test_run_starts_from_the_weights_and_predicts_without_them(phantom, tmp_path):
    path = tmp_path / "weights.pth"
    network = save_random_weights(NAME, path)
    more = (*OVERRIDES, "recipe=best", f"backbone.pretrained={path}", "trainer.learning_rate=1e-9")
    run = train_run(*create_overrides("phantom", phantom, tmp_path, *more))
    path.unlink()
    predictor = convformer.load(run.directory, device="cpu")
    actual = predictor.members[0].model.timm_encoder.network.conv1[0].weight
    torch.testing.assert_close(actual, network.conv1[0].weight)
    assert predictor.predict(torch.rand(40, 50), spacing_mm=(2, 2)).shape == (40, 50)
