name: none
pooling: false  # true puts ConvFormer's pooling module in place of the patch embedding
