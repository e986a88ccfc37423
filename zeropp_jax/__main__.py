"""`python -m zeropp_jax`, the same as `zeropp`."""

import sys

from zeropp_jax._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
