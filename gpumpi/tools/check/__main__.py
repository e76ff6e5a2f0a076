import sys

from gpumpi.tools.check import main

sys.exit(main())
