"""The only code that calls CUDA."""
