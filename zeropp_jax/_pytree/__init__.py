"""Pytrees, Flax objects and int8 weights as plain arrays, and which of those are trained."""
