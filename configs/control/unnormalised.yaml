# @package _global_
# ConvFormer with Eq. 4 as printed.
defaults:
  - override /fix: convformer

fix:
  window: unnormalised
