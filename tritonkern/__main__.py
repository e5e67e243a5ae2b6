"""`python -m tritonkern` is the `tritonkern` command."""

import sys

from tritonkern.tools.cli import main

sys.exit(main())
