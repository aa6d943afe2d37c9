"""Quantizes an ONNX file to int8, with as few layers in float as an accuracy budget allows."""
