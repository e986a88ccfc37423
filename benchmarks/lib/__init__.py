"""What the benchmarks share. Importing it puts the examples, whose models they use, on the path."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))
