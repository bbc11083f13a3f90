import sys

from snugfit.commands.cli import main

sys.exit(main())
