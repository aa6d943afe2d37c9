weight: 1.0
label_smoothing: 0.0
class_weights: null       # a number for each class
