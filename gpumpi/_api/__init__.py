"""The classes behind `gpumpi.MPI`."""
