name: transfuse
width: ${by_scale:64,8,4}  # of the ResNet's stem
blocks: ${by_scale:[3,4,6],[1,2,2],[1,1,1]}
dim: ${by_scale:768,128,32}
depth: ${by_scale:12,4,2}
heads: ${by_scale:12,4,2}
head_dim: ${by_scale:64,32,16}
mlp_dim: ${by_scale:3072,256,64}
pooling_width: ${by_scale:64,16,8}
dropout: 0.1
branch_dropout: 0.2  # of whole channels; half of it after each fusion
head_weights: [0.2, 0.3, 0.5]  # coarse, transformer, fine
