"""The part of `compare_with_nnunet.py` that runs in nnU-Net's environment.

nnU-Net plans, preprocesses, trains and predicts its 2D configuration as released, except that:

- its polynomial learning rate follows the elapsed fraction of the given time, not 1,000 epochs;
- it spends no time on validation;
- on a CPU its batch is reduced to `CPU_BATCH_PIXEL_COUNT`, or it would take only a few steps;
- on a CPU that has bfloat16, it uses that, which is nearly twice as fast.
"""

import json
import math
import os
import sys
import time
from pathlib import Path

import torch
from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.run.run_training import get_trainer_from_args

CPU_BATCH_PIXEL_COUNT = 4 * 256**2
POLYNOMIAL_POWER = 0.9


def enable_cpu_bfloat16(network: torch.nn.Module, device: torch.device) -> None:
    """Where convformer trains in bfloat16, run the network so too, with float32 outputs."""
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        network.forward = torch.autocast("cpu", torch.bfloat16)(network.forward)
        network.register_forward_hook(
            lambda _, __, y: [x.float() for x in y] if isinstance(y, list) else y.float()
        )


def train_model(dataset_name: str, seconds: float, device: torch.device) -> tuple[str, int]:
    """Train on all cases, and return the model's directory and the step count."""
    trainer = get_trainer_from_args(dataset_name, "2d", "all", device=device)
    if device.type == "cpu":
        plan = trainer.configuration_manager.configuration
        batch_size = max(2, CPU_BATCH_PIXEL_COUNT // math.prod(plan["patch_size"]))
        plan["batch_size"] = min(plan["batch_size"], batch_size)
        os.environ.setdefault("nnUNet_n_proc_DA", "0")  # no loader processes, as in our runs
    trainer.on_train_start()
    enable_cpu_bfloat16(trainer.network.train(), device)
    start_time, step_count = time.monotonic(), 0
    while (progress := (time.monotonic() - start_time) / seconds) < 1:
        learning_rate = trainer.initial_lr * (1 - progress) ** POLYNOMIAL_POWER
        trainer.optimizer.param_groups[0]["lr"] = learning_rate
        trainer.train_step(next(trainer.dataloader_train))
        step_count += 1
    trainer.on_train_end()
    return trainer.output_folder_base, step_count


def predict_masks(
    model_directory: str, image_directory: Path, output_directory: Path, device: torch.device
) -> None:
    """Predict with the defaults of `nnUNetv2_predict`, in this process."""
    output_directory.mkdir()
    predictor = nnUNetPredictor(device=device, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(model_directory, ["all"])
    enable_cpu_bfloat16(predictor.network, device)
    predictor.predict_from_files_sequential(str(image_directory), str(output_directory))


if __name__ == "__main__":
    dataset_name, seconds, work_directory = sys.argv[1], float(sys.argv[2]), Path(sys.argv[3])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    planning.extract_fingerprints([1], num_processes=1)
    planning.plan_experiments([1])
    planning.preprocess([1], configurations=["2d"], num_processes=[1])
    model_directory, step_count = train_model(dataset_name, seconds, device)
    start_time = time.monotonic()
    image_directory = work_directory / "raw" / dataset_name / "imagesTs"
    predict_masks(model_directory, image_directory, work_directory / "predictions", device)
    timing = {"step_count": step_count, "predict_seconds": time.monotonic() - start_time}
    (work_directory / "timing.json").write_text(json.dumps(timing), encoding="utf-8")
    print(timing)
