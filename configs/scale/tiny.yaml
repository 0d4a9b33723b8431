# @package _global_
# Seconds, for tests.
defaults:
  - override /recipe: short

scale:
  name: tiny
  image_size: 64
