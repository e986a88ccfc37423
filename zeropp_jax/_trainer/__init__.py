"""`Zero.trainer`: one compiled step that wires the other layers, and its checkpoints."""
