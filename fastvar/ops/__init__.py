"""Operations: each has a formula, a PyTorch reference and the kernels that replace it."""
