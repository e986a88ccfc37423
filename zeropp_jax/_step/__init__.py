"""Runs a user's loss under a plan: traces it, routes each weight, and takes gradients."""
