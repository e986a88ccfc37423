"""What `zeropp check` runs on each host."""
