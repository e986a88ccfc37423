"""Reads Orbax checkpoints and writes safetensors files, for `zeropp export`."""
