"""Class weights, ignored pixels and gradient accumulation in two processes, against one."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import REPOSITORY, compose_config, run_python
from torch import distributed, nn

from convformer.data.labels import IGNORE_INDEX
from convformer.models.build import ModelSpec
from convformer.models.seam import Backbone
from convformer.runtime.distributed import DistributedContext
from convformer.training.losses import create_loss
from convformer.training.train_step import TrainStep


class Pixelwise(Backbone):
    def __init__(self):
        super().__init__()
        self.classify = nn.Conv2d(1, 3, 1)

    def forward(self, image):
        return self.classify(image)


def train_with_each_weighting(context):
    return train_two_steps(context, "[1,5,20]") + train_two_steps(context, "null")


def train_two_steps(context, class_weights):
    """The losses, then the weights. Unlike Adam, SGD exposes a wrongly scaled gradient."""
    config = compose_config(
        *("loss=focal", "loss.dice_weight=1", f"loss.class_weights={class_weights}"),
        *("trainer.optimizer=sgd", "trainer.accumulation_steps=2", "trainer.precision=float32"),
    )
    torch.manual_seed(0)
    model, images = Pixelwise(), torch.rand(4, 8, 8, 1) * torch.rand(4, 1, 1, 1).sqrt()
    masks = (3 * images[..., 0]).to(torch.uint8)
    masks[0], masks[3, :5] = IGNORE_INDEX, IGNORE_INDEX
    spec, loss = ModelSpec({}, {}, 1, 3, 8), create_loss(config.loss, 3)
    train_step = TrainStep(model, spec, config.trainer, context, 2, loss)
    batch = [x[context.rank :: context.world_size] for x in (images, masks)]
    losses = [context.reduce_mean(train_step.train_batch(*batch, 1.0)) for _ in range(2)]
    if context.is_main_process:  # validation must not wait for the other process
        with torch.no_grad():
            losses.append(loss(model(images.permute(0, 3, 1, 2)), masks).item())
    return losses + model.classify.weight.flatten().tolist()


def test_two_processes_match_one(tmp_path):
    def run_process(rank):
        paths = [str(REPOSITORY / "tests"), *sys.path]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = {"PYTHONPATH": ":".join(paths), "GLOO_SOCKET_IFNAME": loopback}
        output = run_python(__file__, rank, tmp_path / "store", env=environment, timeout=600)
        return json.loads(output.splitlines()[-1])

    with ThreadPoolExecutor(2) as pool:
        actual, _ = pool.map(run_process, [0, 1])
    expected = train_with_each_weighting(DistributedContext(torch.device("cpu")))
    assert actual == pytest.approx(expected, rel=1e-4)


if __name__ == "__main__":
    rank, store = int(sys.argv[1]), sys.argv[2]
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    print(json.dumps(train_with_each_weighting(DistributedContext(torch.device("cpu"), rank, 2))))
    distributed.destroy_process_group()
