# @package _global_
defaults:
  - override /dataset: phantom
  - override /scale: compact

trainer:
  epochs: 8

hydra:
  sweeper:
    params:
      fix: none,convformer
