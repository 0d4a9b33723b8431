# @package _global_
defaults:
  - paper

recipe:
  name: short

trainer:
  epochs: 15
  batch_size: 8
  learning_rate: 2e-3  # the peak
  schedule: one_cycle
