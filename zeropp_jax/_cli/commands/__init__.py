"""One module for each `zeropp` command.

Its docstring is the command's help. `configure(parser)` adds its options, and `run(args)` returns
its exit status, or raises `ValueError` for bad input.
"""
