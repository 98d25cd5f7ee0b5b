"""The errors that Shunter raises."""

from collections.abc import Iterable


class ShunterError(RuntimeError):
    """Any failure. `ranks` lists the ranks at fault, where they are known."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message if message.startswith("shunter: ") else f"shunter: {message}")
        self.ranks = tuple(ranks)


class RefusedError(ShunterError):
    """A rank could not make the call, or the ranks disagree on it. The group stays usable."""


class BrokenError(ShunterError):
    """A round did not complete. Every later call on the group fails too."""


class MixedRoutingError(RefusedError):
    """Some ranks counted a plan from ids and others from a mask. All of them get this error."""


class MisuseError(ShunterError, AssertionError):
    """A mistake for which DeepEP raises AssertionError."""


def reason_of(error: BaseException) -> str:
    """Returns an error's text for use inside another message."""
    if isinstance(error, ShunterError):
        return str(error).removeprefix("shunter: ")
    return f"{type(error).__name__}: {error}"
