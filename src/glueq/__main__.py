import sys

from glueq.cli import main

sys.exit(main())
