class ArgumentError(ValueError):
    """An argument is wrong. The call changed nothing."""


class UnsupportedError(NotImplementedError):
    """The model, cache, option or version is one that kvskim cannot serve."""


class UsageError(ArgumentError):
    """A command's options are wrong, whatever its files hold."""


class ServerError(RuntimeError):
    """A server that a command started has failed."""
