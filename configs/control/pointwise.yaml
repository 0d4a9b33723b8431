# @package _global_
# ConvFormer with 1×1 projections.
defaults:
  - override /fix: convformer

fix:
  projection: 1
