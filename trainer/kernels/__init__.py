"""Triton kernels and their CPU and portable counterparts: tensors in, tensors out."""
