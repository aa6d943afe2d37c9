name: custom
_target_: ???             # pkg.factory, called with num_classes and args; it gives a function of (logits, targets)
args: {}
weight: 1.0
activation: null          # softmax | sigmoid | none; null: the loss's own .activation, or else by the data
