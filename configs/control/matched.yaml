# @package _global_
# Plain SETR with as many parameters as SETR with ConvFormer.
defaults:
  - override /backbone: setr_matched
  - override /fix: none
