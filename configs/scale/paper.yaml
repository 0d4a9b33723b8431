# The paper's sizes. Backbones list their sizes as ${by_scale:paper,compact,tiny}.
name: paper
image_size: 256
