# @package _global_
hydra:
  sweeper:
    params:
      dataset: acdc,isic,ich
      backbone: setr,transunet,transfuse,fatnet,patcher
      fix: none,reattention,layerscale,refiner,convformer
