name: custom
_target_: ???             # pkg.factory, called with args; it returns a function of (logits, targets)
args: {}
weight: 1.0
activation: null          # softmax | sigmoid | none; null: the loss's .activation, or else as the data suggests
