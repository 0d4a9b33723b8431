defaults:
  - _self_
  - dataset: acdc
  - backbone: setr
  - fix: convformer
  - loss: dice_cross_entropy
  - recipe: paper
  - scale: paper
  - control: null
  - experiment: null

seed: 0
data_root: data
output_root: outputs
init_from: null  # a run or best.pt whose weights start this run
score_test: true  # false scores only the validation split, for tuning
tag: null  # a label for the run, in `convformer runs` and in reports

dataset:
  root: ${data_root}/${dataset.name}  # only ever read
  split_seed: 0
  split_file: null  # a CSV with the columns patient and split, or nnU-Net's splits_final.json
  fold: null  # 0 to folds - 1: that fold of a cross-validation; all: train on every fold
  folds: 5
  spacing_mm: null  # resample to this pixel size and crop; null resizes the whole image
  window: null  # [level, width] in Hounsfield units, for CT
  # percentile, zscore, ct or [level, width]; or a list of these, one for each channel.
  normalization: null  # null is ct where dataset.json says CT, and otherwise percentile
  patches: false  # true trains on patches of each slice, and predicts with a sliding window
  downsampling: 1  # with patches and no spacing_mm: the side of a pixel, in source pixels

# Only some backbones and fixes read these. Here, a sweep can set them for all.
backbone:
  pretrained: null
fix:
  alpha: null

recipe:
  tta: false  # predict as the mean over two rotations and a zoom
  largest_component: false  # keep one part of each class that the training masks draw as one

trainer:
  optimizer: adam  # adamw, sgd
  momentum: 0.9  # of sgd
  nesterov: false  # of sgd
  polynomial_power: 0.9  # of schedule=polynomial
  epoch_steps: null  # null is the training slices divided by the batch size
  # Draw cases uniformly, and this fraction of the samples on a labelled pixel of a random class.
  foreground_fraction: null  # null shuffles the slices, or is 0.5 with dataset.patches
  accumulation_steps: 1  # each batch is computed in this many equal parts, to save memory
  muon: false  # Muon for the hidden weights, which alone then decay; Adam for the others
  average: null  # validate and keep the weights' mean over about this fraction of the latest steps
  device: auto  # cpu, cuda, cuda:1
  precision: auto  # bfloat16 where the hardware has it; else float32 on a CPU, float16 on a GPU
  workers: auto  # loader processes
  # On a GPU, auto turns each of these on where it works. true fails where it cannot work.
  graph: auto  # replay each step as one CUDA graph
  triton: auto  # the fused CSA kernel
  compile: auto  # torch.compile on each block, if the run is long enough to repay it

augmentation:
  shift: null  # up to this fraction of the side; rotation and zoom then join it in one warp
  flip: none  # horizontal, vertical, both
  elastic: 0  # a smooth deformation by up to about this fraction of the side, such as 0.04

sweep:
  devices: auto  # one job at a time on each, such as [cuda:0,cuda:2]; auto is every GPU

bench:
  steps: 5
  # The data set that is imitated, by default ACDC.
  channels: 1
  classes: 4  # with the background
  slices: 1350  # in the training split; trainer.compile=auto depends on the run's length

hydra:
  sweep:
    dir: ${output_root}/launcher/${now:%Y-%m-%d_%H-%M-%S}
