"""Assembles a global batch from each process's rows, and checks that the processes agree."""
