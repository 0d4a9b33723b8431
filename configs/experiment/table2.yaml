# @package _global_
hydra:
  sweeper:
    params:
      fix.alpha: 0.2,0.4,0.6,0.8,1.0
