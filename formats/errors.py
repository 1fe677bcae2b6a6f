"""The one exception that users are meant to see."""


class MxtileError(Exception):
    """Bad input or a failure. The message is a line or two naming the file, the cause and what to do."""
