"""`python -m toolweave`."""

from toolweave._cli.app import main

main()
