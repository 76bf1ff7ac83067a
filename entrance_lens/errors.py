"""The one exception that a user's mistake raises."""


class InputError(Exception):
    """Something the user gave cannot be used. The message names the cause and the remedy."""
