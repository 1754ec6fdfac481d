"""The switch: kernels for PyTorch's own operators of attention, which run them on attnc."""
