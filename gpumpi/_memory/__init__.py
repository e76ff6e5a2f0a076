"""Bounce buffers, and memory that other ranks can map."""
