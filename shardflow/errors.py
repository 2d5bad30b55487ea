"""The errors that shardflow raises on purpose. Anything else is a bug, in it or in a user's function."""


class ShardflowError(Exception):
    """A problem that the message explains, with the way out."""


class UsageError(ShardflowError, ValueError):
    """An option, a stage or an input file that cannot be used as given."""


class StorageError(ShardflowError, OSError):
    """Storage refused a request or stayed unreachable. It says nothing about the data."""


class MissingFileError(StorageError, FileNotFoundError):
    """Storage answered, and has no such file."""


class BadDataError(ShardflowError):
    """Bytes that are damaged, cut short or not what they claim to be."""
