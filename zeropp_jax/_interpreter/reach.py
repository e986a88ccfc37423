from zeropp_jax._interpreter.reachability import reachable as reach  # noqa: F401
