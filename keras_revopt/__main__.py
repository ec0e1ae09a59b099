"""`python -m keras_revopt` is the `keras-revopt` command."""

import sys

from keras_revopt.cli import main

sys.exit(main())
