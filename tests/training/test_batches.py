"""Training batches."""

import torch
from helpers import compose_config, create_overrides, prepare_test_dataset

from convformer.runtime.distributed import DistributedContext
from convformer.training.batches import BatchLoader


def test_batches_differ_by_epoch_and_repeat_with_any_worker_count(phantom, tmp_path):
    overrides = create_overrides("phantom", phantom, tmp_path)
    data, context = prepare_test_dataset(*overrides), DistributedContext(torch.device("cpu"))

    def load_two_epochs(worker_count, seed=0):
        config = compose_config(*overrides, f"trainer.workers={worker_count}", f"seed={seed}")
        loader = BatchLoader(data, config, context)
        return torch.stack([torch.cat([x for x, _ in loader.iterate_epoch(e)]) for e in range(2)])

    images = load_two_epochs(0)
    assert torch.equal(images, load_two_epochs(2))
    assert not torch.equal(images, load_two_epochs(0, seed=1))
    assert len(images.flatten(0, 1).unique(dim=0)) > 0.95 * 2 * images.shape[1]
