"""`python -m mxtile.cli`."""

from mxtile.cli.main import main

main()
