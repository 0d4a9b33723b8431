# @package _global_
# ConvFormer's pooling module in front of the plain transformer.
defaults:
  - override /fix: none

fix:
  pooling: true
