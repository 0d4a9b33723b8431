name: tversky
alpha: 0.3  # the weight of false positives
beta: 0.7  # the weight of false negatives; 0.5 for both is the Dice loss
cross_entropy_weight: 0  # of an added cross-entropy
class_weights: null  # one for each class, the background first
