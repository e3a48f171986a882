class Fault(Exception):
    """The kernel did what a real card would stop it for, or leave undefined."""


class Unsupported(Exception):
    """The PTX holds something that this interpreter does not know."""
