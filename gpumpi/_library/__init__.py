"""What the MPI library offers: its per-message calls, and whether it takes device pointers."""
