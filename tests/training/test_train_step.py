"""The training step: in half precision, in micro-batches, as a CUDA graph, and across processes."""

import json
import sys

import pytest
import torch
from helpers import (
    BACKBONES,
    FIXES,
    REPOSITORY,
    compose_config,
    compute_relative_error,
    create_train_step,
    run_python,
)
from torch import distributed

from convformer.models.build import build_model, create_model_spec
from convformer.runtime.distributed import DistributedContext
from convformer.runtime.parallel import map_in_threads
from convformer.training.train_step import TrainStep

PAIRS = [(backbone, fix) for backbone in BACKBONES for fix in FIXES]


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("fix", ["none", "reattention", "refiner", "convformer"])
@pytest.mark.parametrize("recipe", ["short", "best"])
def test_half_precision_steps_lower_the_loss(recipe, fix, precision):
    overrides = (f"fix={fix}", f"trainer.precision={precision}", f"recipe={recipe}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    _, train_step = create_train_step(*overrides, device=device)
    images, masks = torch.rand(2, 64, 64, 1), torch.ones(2, 64, 64, dtype=torch.uint8)
    losses = [train_step.train_batch(images, masks, 1e-2) for _ in range(8)]
    assert losses[-1].dtype == torch.float32
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_accumulation_matches_whole_batch_for_pixelwise_loss(precision):
    images, masks = torch.rand(2, 64, 64, 1), torch.randint(4, (2, 64, 64))

    def compute_update(accumulation_steps):
        torch.manual_seed(0)
        model, train_step = create_train_step(
            *("backbone=patcher", "fix=none", "backbone.drop_path=0", "backbone.dropout=0"),
            *("loss=focal", "trainer.optimizer=sgd", f"trainer.precision={precision}"),
            *("trainer.average=0.5", f"trainer.accumulation_steps={accumulation_steps}"),
        )
        train_step.scaler = torch.amp.GradScaler("cpu", 128, enabled=precision == "float16")
        before, batch_sizes = model.classify.weight.detach().clone(), []
        model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
        loss = train_step.train_batch(images, masks, 0.1)
        assert batch_sizes == [2 // accumulation_steps] * accumulation_steps
        assert train_step.average.step_count == 1
        return loss.item(), model.classify.weight - before

    (expected_loss, expected_update), (loss, update) = map(compute_update, (1, 2))
    assert loss == pytest.approx(expected_loss, rel=1e-3)
    assert compute_relative_error(update, expected_update) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backbone", "fix", "recipe"),
    [
        *((*pair, "short") for pair in PAIRS),
        ("hourglass", "convformer", "best"),
        ("setr", "convformer", "best trainer.accumulation_steps=2"),
        ("setr", "convformer", "short trainer.optimizer=sgd trainer.nesterov=true loss=tversky"),
        ("setr", "convformer", "short trainer.optimizer=adamw loss.class_weights=[1,2,3,4]"),
    ],
)
def test_graph_replay_matches_eager_steps(backbone, fix, recipe):
    def compute_losses(graph):
        torch.manual_seed(0)
        overrides = (f"backbone={backbone}", f"fix={fix}", *f"recipe={recipe}".split())
        options = (f"trainer.graph={graph}", "trainer.precision=float32")
        model, train_step = create_train_step(*overrides, *options, device="cuda:0")
        losses, was_updated = [], []
        assert train_step.plan.graph == (graph == "auto")
        for step, learning_rate in enumerate([1e-3, 1e-3, 0, 1e-3, 1e-3]):
            before = [weight.detach().clone() for weight in model.parameters()]
            masks = torch.full((2, 64, 64), step % 4, dtype=torch.uint8)
            losses.append(train_step.train_batch(torch.rand(2, 64, 64, 1), masks, learning_rate))
            was_updated.append(not all(map(torch.equal, before, model.parameters())))
        assert was_updated == [True, True, False, True, True]
        return torch.stack(losses).tolist()

    assert compute_losses("auto") == pytest.approx(compute_losses("false"), rel=1e-2)


def compute_losses(fix, context):
    torch.manual_seed(0)
    config = compose_config("scale=tiny", f"fix={fix}", "recipe=paper", "trainer.precision=float32")
    spec = create_model_spec(config, channels=1, classes=4)
    model = build_model(spec)
    for layer in (module for module in model.modules() if isinstance(module, torch.nn.Dropout)):
        layer.p = 0
    images = torch.rand(4, 64, 64, 1)
    batch = [
        x[context.rank :: context.world_size]
        for x in (images, (4 * images[..., 0]).to(torch.uint8))
    ]
    train_step = TrainStep(model, spec, config.trainer, context, step_count=10**6)
    assert (train_step.plan.graph, train_step.plan.compile) == (context.world_size == 1, True)
    return [context.reduce_mean(train_step.train_batch(*batch, 1e-3)) for _ in range(4)]


@pytest.mark.gpu
@pytest.mark.parametrize("fix", ["convformer", "reattention"])
def test_two_compiled_processes_match_one(fix, tmp_path):
    def run_process(rank):
        paths = [str(REPOSITORY / "tests"), *sys.path]
        environment = {"PYTHONPATH": ":".join(paths), "GLOO_SOCKET_IFNAME": "lo"}
        output = run_python(__file__, fix, rank, tmp_path / "store", env=environment, timeout=600)
        return json.loads(output.splitlines()[-1])

    expected = compute_losses(fix, DistributedContext(torch.device("cuda:0")))
    for losses in map_in_threads(run_process, [0, 1]):
        assert losses == pytest.approx(expected, rel=5e-3)


if __name__ == "__main__":  # NCCL refuses two processes on one GPU, and Gloo does not
    fix, rank, store = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    print(json.dumps(compute_losses(fix, DistributedContext(torch.device("cuda:0"), rank, 2))))
    distributed.destroy_process_group()
