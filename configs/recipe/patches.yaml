# @package _global_
# For small targets, with any backbone. Checked on CT-ICH's validation patients.
defaults:
  - best

recipe:
  name: patches
  tta: false
  largest_component: false

dataset:
  patches: true
  spacing_mm: auto
  downsampling: auto

trainer:
  epochs: 10
  epoch_steps: 250

augmentation:
  gamma: auto
  contrast: auto
  flip: auto
