# @package _global_
# For any data set. Each `auto` is derived from the training split, unless you override it.
defaults:
  - override /backbone: hourglass
  - override /scale: compact
  - override /recipe: best

dataset:
  patches: auto
  spacing_mm: auto
  downsampling: auto
  normalization: auto

scale:
  image_size: auto

backbone:
  widths: auto
  timm_encoder: auto

trainer:
  epochs: auto
  epoch_steps: 250
  foreground_fraction: 0.5

augmentation:
  gamma: auto
  contrast: auto
  rotation_degrees: auto
  flip: auto
