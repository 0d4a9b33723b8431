# @package _global_
# The same wiring, narrower and shallower: minutes on a laptop.
defaults:
  - override /recipe: short

scale:
  name: compact
  image_size: 128
