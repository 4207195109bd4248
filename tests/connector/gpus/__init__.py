"""vLLM as it runs on an H100 or a B200, less the compiled kernels. Run with RIG_PLATFORM=gpus.platform.Cuda."""
