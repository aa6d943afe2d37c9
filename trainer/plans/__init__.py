"""Plans choose the settings of ordinary runs, and leave the training to `fit`."""
