"""What a step holds and sends: from its trace for `Zero.report`, or from a size for an estimate."""
