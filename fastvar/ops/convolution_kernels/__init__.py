"""The CPU and Triton kernels that `ops.convolution` selects from."""
