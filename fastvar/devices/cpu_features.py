"""The instruction sets of this processor that decide which dtypes and convolution kernels are fast."""

import torch

HAS_AVX2 = torch.cpu._is_avx2_supported()
HAS_AVX512_BF16 = torch.cpu._is_avx512_bf16_supported()
HAS_AMX = torch.cpu._is_amx_tile_supported()  # oneDNN's bfloat16 products then outrun any vector kernel
