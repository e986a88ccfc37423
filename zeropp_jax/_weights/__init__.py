"""A weight during a step: when it is all-gathered, and when its gradient is reduce-scattered."""
