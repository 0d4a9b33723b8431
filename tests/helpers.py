"""Functions that several test modules use."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from PIL import Image

from convformer.cli.composition import compose_command
from convformer.cli.main import main
from convformer.data.prepare import prepare_dataset
from convformer.models.build import build_model, create_model_spec
from convformer.runtime.distributed import DistributedContext
from convformer.training.job import plan_jobs
from convformer.training.losses import create_loss
from convformer.training.train_step import TrainStep

REPOSITORY = Path(__file__).parents[1]
BACKBONES = ["setr", "transunet", "transfuse", "fatnet", "patcher"]
FIXES = ["none", "reattention", "layerscale", "refiner", "convformer"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LPS = np.diag([-1.0, -1.0, 1.0, 1.0])


def compose_requests(*overrides, config_directory=None):
    arguments = argparse.Namespace(
        overrides=list(map(str, overrides)),
        multirun=True,
        cfg=None,
        from_config=None,
        config_dir=config_directory,
    )
    with compose_command(arguments) as composition:
        return [composed.request for composed in composition.runs]


def compose_configs(*overrides):
    return [request.config for request in compose_requests(*overrides)]


def compose_config(*overrides):
    (config,) = compose_configs(*overrides)
    return config


def create_spec(*overrides, channels=1, classes=4):
    return create_model_spec(compose_config(*overrides), channels, classes)


def create_tiny_model(backbone, fix, channels=1):
    return build_model(
        create_spec(f"backbone={backbone}", f"fix={fix}", "scale=tiny", channels=channels)
    )


def create_train_step(*overrides, device="cpu", step_count=1):
    """A one-channel model and its `TrainStep`, by default at tiny scale with batches of 2."""
    config = compose_config("scale=tiny", "trainer.batch_size=2", *overrides)
    spec, context = create_model_spec(config, 1, 4), DistributedContext(torch.device(device))
    model = build_model(spec)
    return model, TrainStep(
        model, spec, config.trainer, context, step_count, create_loss(config.loss, 4)
    )


def compute_output_and_gradients(function, inputs, parameters=()):
    """The output, then the gradients of a fixed random projection of it."""
    output = function(*inputs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return [output, *torch.autograd.grad(output, [*inputs, *parameters], upstream.to(output))]


def create_overrides(dataset, root, output_root, *more):
    """Overrides for a short run."""
    defaults = ["scale=tiny", "trainer.epochs=1", "trainer.device=cpu"]
    return [
        f"dataset={dataset}",
        f"dataset.root={root}",
        f"output_root={output_root}",
        *defaults,
        *more,
    ]


def prepare_test_dataset(*overrides):
    return prepare_dataset(compose_config(*overrides))


def plan_run(*overrides):
    return plan_jobs(compose_requests(*overrides))[0].run


def run_cli(*arguments):
    return main(list(map(str, arguments)))


def train_run(*overrides):
    assert run_cli("train", *overrides) == 0
    return plan_run(*overrides)


def run_python(*arguments, **options):
    """Run Python in a process of its own, and return what it printed."""
    environment = os.environ | options.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def compute_relative_error(actual, expected):
    actual, expected = (
        np.asarray(x.detach().cpu().double() if hasattr(x, "detach") else x)
        for x in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compute_dice(first, second):
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


def read_cached_case(cache, name):
    """Copies that do not follow changes to the cache's files."""
    images, masks = cache.map_case(name)
    return np.array(images, np.float32), np.array(masks)


def save_nifti(path, voxels, spacing=(1, 1, 1), affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nib.Nifti1Image(voxels, LPS @ np.diag([*spacing, 1]) if affine is None else affine)
    image.to_filename(path)
    return path


def load_nifti(path):
    return np.asarray(nib.load(path).dataobj)


def save_raster(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def create_disk_mask(shape=(48, 64), centre=(20, 30), radius=12):
    rows, columns = np.indices(shape)
    return np.hypot(rows - centre[0], columns - centre[1]) < radius


def write_raster_dataset(images, masks, names, mask_suffix="", image_suffix=".png", colour=True):
    """Bright discs on noise, with masks of 0 and 255."""
    random = np.random.default_rng(0)
    for name in names:
        mask = create_disk_mask(centre=random.uniform(16, 32, 2), radius=random.uniform(8, 14))
        pixels = random.uniform(0, 80, (*mask.shape, 3)) + 150 * mask[..., None]
        pixels = (pixels if colour else pixels[..., 0]).astype(np.uint8)
        save_raster(images / f"{name}{image_suffix}", pixels)
        save_raster(masks / f"{name}{mask_suffix}.png", mask.astype(np.uint8) * 255)
