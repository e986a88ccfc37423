"""The `zeropp` command.

Nothing that `main` imports may import JAX, so that the launcher starts quickly and holds no
accelerator. The commands that need JAX import it when they run.
"""
