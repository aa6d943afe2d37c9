"""Runs a classifier over labelled images and scores it."""
