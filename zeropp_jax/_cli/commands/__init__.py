"""One module for each `zeropp` command."""
