"""Print the tables of docs/performance.md for the 3D block and for converted networks.

python scripts/benchmark_conversion.py [--device cuda] [--quick]

It needs the `dev` extra. No weights are downloaded.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from itertools import accumulate

import timm
import torch
from monai.networks.nets import UNETR, SwinUNETR
from tabulate import tabulate
from torch import Tensor, nn
from torchvision.models import vit_b_32
from transformers import SegformerConfig, SegformerForSemanticSegmentation

from convformer import ConvFormerBlock, convert_model

BLOCK_DIM, BLOCK_HEADS = 96, 3
TIMM_NETWORKS = {
    "timm ViT-Ti/16": "vit_tiny_patch16_224",
    "timm DeiT-Ti/16, distilled": "deit_tiny_distilled_patch16_224",
    "timm Swin-T": "swin_tiny_patch4_window7_224",
}


def create_networks() -> Iterator[tuple[str, nn.Module, tuple[int, ...]]]:
    """Yield each network's name, the network and the shape of its batch."""
    for label, name in TIMM_NETWORKS.items():
        yield label, timm.create_model(name), (2, 3, 224, 224)
    yield "torchvision ViT-B/32", vit_b_32(), (2, 3, 224, 224)
    yield "SegFormer-B0", SegformerForSemanticSegmentation(SegformerConfig()), (2, 3, 256, 256)
    yield "UNETR", UNETR(1, 4, 64, hidden_size=384, mlp_dim=1536, num_heads=6), (1, 1, 64, 64, 64)
    yield "SwinUNETR", SwinUNETR(1, 4), (1, 1, 64, 64, 64)


def run_backward(model: nn.Module, batch: Tensor) -> None:
    """Compute the gradients of the output's mean square."""
    model.zero_grad()
    output = model(batch)
    getattr(output, "logits", output).square().mean().backward()


def measure_step_seconds(model: nn.Module, batch: Tensor, step_count: int) -> float:
    """Return the median time of a training step with AdamW, after one warm-up step."""
    optimizer, durations = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), []
    for _ in range(1 + step_count):
        start_time = time.perf_counter()
        run_backward(model, batch)
        optimizer.step()
        if batch.is_cuda:
            torch.cuda.synchronize(batch.device)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[1:])


def measure_peak_bytes(model: nn.Module, batch: Tensor) -> int:
    """Return the peak of the tensor memory that a forward and backward pass allocates."""
    model.zero_grad()
    if batch.is_cuda:
        torch.cuda.reset_peak_memory_stats(batch.device)
        initial_bytes = torch.cuda.memory_allocated(batch.device)
        run_backward(model, batch)
        return torch.cuda.max_memory_allocated(batch.device) - initial_bytes
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run_backward(model, batch)
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))


def benchmark_block(side: int, device: torch.device, step_count: int) -> dict[str, str]:
    """Return the table row of a 3D block on side³ tokens."""
    block = ConvFormerBlock(BLOCK_DIM, BLOCK_HEADS, spatial_dims=3).to(device)
    batch = torch.randn(1, BLOCK_DIM, side, side, side, device=device, requires_grad=True)
    return {
        "Tokens": f"{side}³",
        "Step s": f"{measure_step_seconds(block, batch, step_count):.3g}",
        "Peak memory MiB": f"{measure_peak_bytes(block, batch) / 2**20:,.0f}",
        "Dense maps would take MiB": f"{BLOCK_HEADS * side**6 * 4 / 2**20:,.0f}",
    }


def benchmark_network(model: nn.Module, batch: Tensor, step_count: int) -> dict[str, str]:
    """Return a network's step time and parameter count, before and after conversion."""
    row = {"Batch": "×".join(map(str, batch.shape))}
    for variant in ("Original", "Converted"):
        if variant == "Converted":
            convert_model(model, batch)
        row[f"{variant} step s"] = f"{measure_step_seconds(model, batch, step_count):.3g}"
        row[f"{variant} parameters"] = f"{sum(x.numel() for x in model.parameters()) / 1e6:.1f}M"
    return row


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    """Print a title and a Markdown table."""
    print(title, tabulate(rows, "keys", "github", disable_numparse=True), "", sep="\n\n")


def main() -> None:
    """Run both benchmarks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--quick", action="store_true", help="one step, 16³ tokens, one network")
    arguments = parser.parse_args()
    device, step_count = arguments.device, 1 if arguments.quick else 3
    torch.manual_seed(0)
    print(f"float32 on {device}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}\n")
    sides = [16] if arguments.quick else [16, 32]
    print_table(
        f"ConvFormerBlock({BLOCK_DIM}, heads={BLOCK_HEADS}, spatial_dims=3), batch size 1",
        [benchmark_block(side, device, step_count) for side in sides],
    )
    rows = []
    for name, model, shape in create_networks():
        batch = torch.randn(shape, device=device)
        rows.append({"Network": name} | benchmark_network(model.to(device), batch, step_count))
        if arguments.quick:
            break
    print_table("Training step before and after convert_model", rows)


if __name__ == "__main__":
    main()
