# Plain SETR, widened until it has as many parameters as SETR with ConvFormer.
defaults:
  - setr

dim: ${by_scale:880,240,56}
head_dim: ${by_scale:112,64,32}
mlp_dim: ${by_scale:3552,556,176}
