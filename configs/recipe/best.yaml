# @package _global_
# Chosen on ACDC's validation patients, with experiment=laptop's model.
recipe:
  name: best
  tta: true
  largest_component: true

trainer:
  epochs: 50
  batch_size: 8
  learning_rate: 1e-2  # the peak
  schedule: linear
  weight_decay: 0.1
  muon: true
  average: 0.125

augmentation:
  probability: 1
  gamma: [0.67, 1.4]
  rotation_degrees: 40
  zoom: [0.8, 1.25]
  shift: 0.1
  contrast: [0.75, 1.3]
