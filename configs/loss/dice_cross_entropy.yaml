name: dice_cross_entropy  # the paper's loss
dice_weight: 1  # 0 is cross-entropy alone
class_weights: null  # one for each class, the background first
