"""Makes, loads and shards parameters, and keeps their persistent compute copy."""
