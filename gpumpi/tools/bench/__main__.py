import sys

from gpumpi.tools.bench import main

sys.exit(main())
