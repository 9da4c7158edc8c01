"""The error that ends a command with exit status 2."""


class UsageError(Exception):
    """Bad arguments, configuration or dataset, or a cluster out of reach. The message names the cause and the cure."""
