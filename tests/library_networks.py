"""Small networks of other libraries, with random weights.

The libraries are imported on first use, because each takes seconds.
"""

from functools import partial

import torch


def create_timm_network(name, size=(32, 48), **options):
    import timm

    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 8}
    if name.startswith("swin"):
        sizes = {"embed_dim": 16, "depths": (2, 2), "num_heads": (2, 4), "window_size": 4}
    model = timm.create_model(name, img_size=size, num_classes=3, **sizes | options)
    return model, torch.randn(3, 3, *size)


def create_torchvision_vit():
    from torchvision.models import VisionTransformer

    model = VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3)
    torch.nn.init.normal_(model.heads.head.weight, std=0.1)  # zeros would block every gradient
    return model, torch.randn(3, 3, 32, 32)


def create_segformer(**options):
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    config = SegformerConfig(
        num_encoder_blocks=2,
        depths=[2, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        num_attention_heads=[1, 2],
        decoder_hidden_size=16,
        classifier_dropout_prob=0.0,
        num_labels=3,
        **options,
    )
    return SegformerForSemanticSegmentation(config), torch.randn(2, 3, 32, 48)


def create_unetr(size=(32, 16, 32), **options):
    """A first size of 16 would give its decoder a depth of 2, where oneDNN fails in bfloat16."""
    from monai.networks.nets import UNETR

    sizes = {"feature_size": 4, "hidden_size": 8, "mlp_dim": 8, "num_heads": 2}
    model = UNETR(1, 3, size, spatial_dims=len(size), **sizes, **options)
    return model, torch.randn(1, 1, *size)


def create_swin_unetr(size=(32, 32, 64), depths=(1, 1, 1, 1), window_size=2, **options):
    from monai.networks.nets import SwinUNETR

    options |= {"depths": depths, "window_size": window_size, "spatial_dims": len(size)}
    model = SwinUNETR(1, 3, feature_size=12, mlp_ratio=1, **options)
    return model, torch.randn(1, 1, *size)


# Each returns a network and a batch that it accepts.
NETWORKS = {
    "timm_vit": partial(create_timm_network, "vit_tiny_patch16_224", reg_tokens=2),
    "timm_deit": partial(create_timm_network, "deit_tiny_distilled_patch16_224"),
    "timm_swin": partial(create_timm_network, "swin_tiny_patch4_window7_224"),
    "torchvision_vit": create_torchvision_vit,
    "segformer": create_segformer,
    "unetr": create_unetr,
    "swin_unetr": partial(create_swin_unetr, (32, 64)),
}


def compute_logits(model, images):
    output = model(images)
    return getattr(output, "logits", output)
