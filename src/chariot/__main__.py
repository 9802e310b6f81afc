"""`python -m chariot` is the `chariot` command."""

from chariot.cli import main

main()
