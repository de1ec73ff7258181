"""`python -m oneshape` is the command line."""

import sys

from oneshape.cli import main

sys.exit(main())
