"""Segmentation backbones and attention fixes, which `build` combines by name."""
