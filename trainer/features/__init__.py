"""One pass of a frozen network over images, and linear heads on its features."""
