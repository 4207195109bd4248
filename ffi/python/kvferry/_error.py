"""The one error type."""


class Error(Exception):
    """A failure. Its text names the values, the cause and the fix. `code` says what kind it is, such as "layout"."""

    __module__ = "kvferry"

    def __init__(self, message: str, code: str = "argument") -> None:
        super().__init__(message)
        self.code = code
