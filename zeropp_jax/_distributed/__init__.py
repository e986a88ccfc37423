"""Joins a multi-process job and builds its mesh.

This file imports nothing, so that the `zeropp` command can read `env` without JAX.
"""
