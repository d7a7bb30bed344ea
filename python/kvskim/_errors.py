class ArgumentError(ValueError):
    """An argument is wrong. The call changed nothing."""


class UnsupportedError(NotImplementedError):
    """The model, cache, option or version is one that kvskim cannot serve."""
