# @package _global_
recipe:
  name: paper

trainer:
  epochs: 400
  batch_size: 4  # over all GPUs
  learning_rate: 1e-4
  schedule: constant
  weight_decay: 1e-5

augmentation:
  probability: 0.5  # of each step
  gamma: [1.0, 2.4]
  rotation_degrees: 30
  zoom: [1.0, 1.3]
  contrast: [0.8, 2.0]
