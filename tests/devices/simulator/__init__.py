"""A CUDA device simulated on CPU tensors, on which fastvar takes its `cuda` branches.

It patches torch for a whole process, so tests start a subprocess with `launch.run_python`. Work runs at once,
and vector clocks track what a GPU would still have pending. It shows nothing about speed, cuDNN or NCCL.
"""
