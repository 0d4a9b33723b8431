# @package _global_
# No attention at all.
defaults:
  - override /backbone: unet
  - override /fix: none
