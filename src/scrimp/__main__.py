import sys

from scrimp.cli import main

sys.exit(main())
