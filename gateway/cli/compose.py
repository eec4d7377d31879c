"""`baton compose`"""

import click

COMMANDS: list[click.Command] = []
