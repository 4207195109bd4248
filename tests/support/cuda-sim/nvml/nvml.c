// UCX's CUDA module links to this one function of NVML. It looks the others up, and does without them.
const char *nvmlErrorString(int code) { return "the simulated driver has no NVML"; }
