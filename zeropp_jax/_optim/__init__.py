"""Optax transformations with sharded state, float32 masters, loss scaling and offload."""
