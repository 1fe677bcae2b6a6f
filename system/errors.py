"""The one exception that users are meant to see."""


class MxtileError(Exception):
    """Bad input or a failure. The message is a line or two naming the file, the cause and what to do."""


def describe_os_error(error: OSError) -> str:
    """The message for an `OSError` that no code nearer to its cause has explained."""
    return f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
