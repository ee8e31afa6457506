"""`python -m benchmarks.gpu_report`: measures every GPU target beside its baseline."""
