name: convformer
alpha: 0.4  # best in the paper's Table 2
window: gaussian  # as released; unnormalised is Eq. 4 as printed; none drops the Gaussian
projection: 3  # the kernel size of Q, K and V
