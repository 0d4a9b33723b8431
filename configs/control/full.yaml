# @package _global_
# ConvFormer as released.
defaults:
  - override /fix: convformer
