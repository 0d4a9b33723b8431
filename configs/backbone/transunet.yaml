name: transunet
width: ${by_scale:64,16,8}  # of the ResNet's root
blocks: ${by_scale:[3,4,9],[1,1,2],[1,1,1]}
dim: ${by_scale:768,128,32}
depth: ${by_scale:12,4,2}
heads: ${by_scale:12,4,2}
head_dim: ${by_scale:64,32,16}
mlp_dim: ${by_scale:3072,256,64}
decoder_widths: ${by_scale:[512,256,128,64,16],[128,64,32,16,16],[32,16,16,8,8]}
embedding_dropout: 0.1
