"""`python -m gateway` is `baton`."""

from gateway.cli.main import main

main(prog_name="baton")
