# @package _global_
# An ACDC model that two CPU cores train well within an hour.
defaults:
  - override /backbone: hourglass
  - override /scale: compact
  - override /recipe: best

scale:
  image_size: 144

dataset:
  spacing_mm: 1.25
