"""From a decoded image to a model's input."""
