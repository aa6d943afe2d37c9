"""From a file to 8-bit pixels. An exported predict.py holds these modules, so they stand alone."""
