pretrained: false         # true, a file of weights, or a run folder
freeze: []                # names or globs of modules and parameters that are not trained
trial: true               # try the model for common mistakes before the first step
