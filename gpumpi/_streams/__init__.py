"""Calls that are queued on a CUDA stream: links, their set-up, and the proxy."""
