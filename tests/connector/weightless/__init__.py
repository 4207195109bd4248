"""vLLM's engine core, scheduler, cache planner, model classes and tensor views, with no weights and no kernels.

A forward pass writes a known value for each token, and checks every value that the real one would read.
"""
