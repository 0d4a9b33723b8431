# @package _global_
# What is ConvFormer's gain due to? Each control is a file in ../control.
hydra:
  sweeper:
    params:
      control: plain,matched,pooling_only,no_gaussian,pointwise,unnormalised,full,unet
