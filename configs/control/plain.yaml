# @package _global_
# The plain transformer.
defaults:
  - override /fix: none
