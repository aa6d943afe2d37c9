weight: 1.0
label_smoothing: 0.0
class_weights: null       # balanced, a list with a weight for each class, or weights by name: {defect: 20}
