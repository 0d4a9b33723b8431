name: fatnet
pretrained: ${by_scale:resnet34.tv_in1k,null,null}  # a name in timm, a local file, or null
width: ${by_scale:64,16,8}  # of the ResNet's stem
blocks: ${by_scale:[3,4,6,3],[1,1,2,1],[1,1,1,1]}
adaptations: ${by_scale:[6,4,2],[3,2,1],[1,1,1]}
head_width: ${by_scale:32,16,8}
dim: ${by_scale:192,64,32}
depth: ${by_scale:12,4,2}
heads: ${by_scale:12,4,2}
head_dim: ${by_scale:64,32,16}
mlp_dim: ${by_scale:768,256,64}
pooling_width: ${by_scale:64,16,8}
dropout: 0.1
