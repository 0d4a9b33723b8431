name: focal
gamma: 2  # each pixel's cross-entropy is multiplied by (1 - p)^gamma
dice_weight: 0  # of an added Dice loss
class_weights: null  # one for each class, the background first
