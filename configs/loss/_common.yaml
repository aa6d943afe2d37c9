weight: 1.0
label_smoothing: 0.0
class_weights: null       # balanced, a number for each class, or by name as {defect: 20}
