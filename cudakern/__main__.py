import sys

from cudakern.cli import main

sys.exit(main())
