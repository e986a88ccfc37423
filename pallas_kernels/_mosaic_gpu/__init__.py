"""Mosaic GPU kernels, for Ampere and later. Each is one pass over memory."""
