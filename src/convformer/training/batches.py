"""Augmented training batches, as a function of the seed and the epoch alone."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from convformer.config.schema import RunConfig
from convformer.data.augment import Augmentation
from convformer.data.cache import Cache
from convformer.data.patches import DEFAULT_FOREGROUND_FRACTION, PatchSampler
from convformer.data.prepare import PreparedDataset
from convformer.errors import InputError
from convformer.runtime.distributed import DistributedContext
from convformer.runtime.parallel import count_cores
from convformer.training.worker_signals import ignore_scheduler_signals

SampleKey = tuple[int, int, int]  # seed, epoch, and the slice's or the patch's index
PATCH_MARGIN = 0.2  # of the side: context that rotation and zoom may bring into a patch
MAX_WORKER_COUNT = 6


class _AugmentedSlices(Dataset[tuple[np.ndarray, np.ndarray]]):
    def __init__(self, cache: Cache, augmentation: Augmentation) -> None:
        self.cache, self.augmentation = cache, augmentation

    def __getitem__(self, key: SampleKey) -> tuple[np.ndarray, np.ndarray]:
        images, masks = self.cache.read_slices(range(key[2], key[2] + 1))
        return self.augmentation(images[0], masks[0], key)


class _AugmentedPatches(Dataset[tuple[np.ndarray, np.ndarray]]):
    def __init__(self, sampler: PatchSampler, augmentation: Augmentation) -> None:
        self.sampler, self.augmentation = sampler, augmentation
        self.size = sampler.cache.preprocessing.size
        self.margin = round(PATCH_MARGIN * self.size) if sampler.cache.preprocessing.patches else 0

    def __getitem__(self, key: SampleKey) -> tuple[np.ndarray, np.ndarray]:
        # The extra element gives the patch a random stream apart from the augmentation's.
        image, mask = self.augmentation(*self.sampler.draw_patch([*key, 1], self.margin), key)
        inner = slice(self.margin, self.margin + self.size)
        return image[inner, inner], mask[inner, inner]


class DistributedBatchSampler:
    """Yields this process's part of `step_count` batches, from the shuffled `indices`."""

    def __init__(
        self,
        indices: Sequence[int],
        batch_size: int,
        step_count: int,
        seed: int,
        context: DistributedContext,
    ) -> None:
        self.indices, self.batch_size, self.step_count = indices, batch_size, step_count
        self.seed, self.context, self.epoch = seed, context, 0

    def __len__(self) -> int:
        return self.step_count

    def __iter__(self) -> Iterator[list[SampleKey]]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(self.indices)
        for batch in np.resize(order, (len(self), self.batch_size)):
            local_indices = batch[self.context.rank :: self.context.world_size]
            yield [(self.seed, self.epoch, int(index)) for index in local_indices]


class BatchLoader:
    """Loads the training split. Its length is the number of steps in an epoch.

    Raises:
        InputError: If the processes cannot divide the batch.
    """

    def __init__(
        self, data: PreparedDataset, config: RunConfig, context: DistributedContext
    ) -> None:
        batch_size, worker_count = config.trainer.batch_size, config.trainer.workers
        accumulation_steps = config.trainer.accumulation_steps
        if batch_size % (context.world_size * accumulation_steps):
            raise InputError(
                f"trainer.batch_size={batch_size} must be divisible by "
                f"WORLD_SIZE={context.world_size} × "
                f"trainer.accumulation_steps={accumulation_steps}."
            )
        is_cuda = context.device.type == "cuda"
        if worker_count == "auto":  # on a CPU, the model needs all cores
            spare_core_count = max(0, count_cores() // context.world_size - 1)
            worker_count = min(MAX_WORKER_COUNT, spare_core_count) if is_cuda else 0
        indices: Sequence[int] = data.list_slice_indices("train")
        step_count = config.trainer.count_epoch_steps(len(indices))
        augmentation = Augmentation(**config.augmentation.to_dict())
        samples: Dataset[tuple[np.ndarray, np.ndarray]] = _AugmentedSlices(data.cache, augmentation)
        fraction = config.trainer.foreground_fraction
        if fraction is not None or data.cache.preprocessing.patches:
            names = [case.name for case in data.get_split_cases("train")]
            fraction = DEFAULT_FOREGROUND_FRACTION if fraction is None else fraction
            samples = _AugmentedPatches(PatchSampler(data.cache, names, fraction), augmentation)
            indices = range(step_count * batch_size)
        self._sampler = DistributedBatchSampler(
            indices, batch_size, step_count, config.seed, context
        )
        self._loader = DataLoader(
            samples,
            batch_sampler=self._sampler,
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            worker_init_fn=ignore_scheduler_signals,
            pin_memory=is_cuda,
            generator=torch.Generator(),  # or starting workers would draw from dropout's generator
        )

    def __len__(self) -> int:
        return len(self._sampler)

    def iterate_epoch(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield images (B, H, W, C) and masks (B, H, W)."""
        self._sampler.epoch = epoch
        return iter(self._loader)
