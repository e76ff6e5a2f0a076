"""Copies between arrays and flat memory: when they may start, and how they are batched."""
