"""The errors that headwise raises. Each also derives from the builtin that a caller would catch."""


class HeadwiseError(Exception):
    """The base of every headwise error."""


class ConfigError(HeadwiseError, ValueError):
    """An option has a value that cannot work."""


class ShapeError(HeadwiseError, ValueError):
    """An array has the wrong shape."""


class DTypeError(HeadwiseError, ValueError, TypeError):
    """An array has the wrong dtype."""


class DeviceError(HeadwiseError, ValueError):
    """An array lives on another device or backend."""


class UnsupportedRuleError(HeadwiseError, ValueError):
    """An operation does not implement the relevance rule that was asked for."""


class FormatError(HeadwiseError, ValueError):
    """A file is damaged, or does not hold what it should."""


class FileError(HeadwiseError, OSError):
    """A file cannot be reached, read or written."""


class MissingFileError(FileError, FileNotFoundError):
    """A file is not there."""


class StateError(HeadwiseError, RuntimeError):
    """A call needs something that no earlier call has left behind."""


class BackendUnavailableError(HeadwiseError, RuntimeError):
    """The device that was asked for is unknown or cannot run."""
