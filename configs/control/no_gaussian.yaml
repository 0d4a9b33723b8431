# @package _global_
# ConvFormer without the Gaussian window.
defaults:
  - override /fix: convformer

fix:
  window: none
