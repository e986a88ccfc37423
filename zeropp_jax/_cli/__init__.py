"""The `zeropp` command. Only `export` imports JAX, and only once it runs."""
