"""How the server says no."""


class Refusal(Exception):
    """A request that is turned away with this status code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code
