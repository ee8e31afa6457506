"""The DALI pipeline that makes RGB clips on a GPU, and the choice between NVDEC and the CPU decoder."""
