name: hourglass
timm_encoder: null  # a network of timm, such as resnet18.a1_in1k, replaces the convolutional encoder
pretrained: ${.timm_encoder}  # its weights: a name in timm, a local file, or null
widths: ${by_scale:[64,128,256],[32,64,96],[16,24]}
dim: ${by_scale:384,128,32}
depth: ${by_scale:4,2,2}
heads: ${by_scale:6,4,2}
head_dim: ${by_scale:64,32,16}
mlp_dim: ${by_scale:768,256,64}
