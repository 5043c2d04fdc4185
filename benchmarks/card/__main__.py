import sys

from benchmarks.card.command import main

sys.exit(main())
