"""`baton chat` and `baton status`"""

import click

COMMANDS: list[click.Command] = []
