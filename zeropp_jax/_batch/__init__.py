"""Assembles a global batch from each process's part, and checks that the processes agree."""
