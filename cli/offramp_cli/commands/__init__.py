"""One module for each command. A command imports its implementation only when it runs, to keep startup fast.

Typer prints a command's docstring as its help. It derives an option's name from the parameter's name by default, so
every option states its name explicitly.
"""
