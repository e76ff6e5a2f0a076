"""Posting, order, probes and progress."""
