"""The errors that Shunter raises."""

from collections.abc import Iterable


class ShunterError(RuntimeError):
    """The base of Shunter's errors. The error of a collective call has fields that say why and where it failed.

    `cause` is "refused", "mismatch", "absent", "frozen", "dead", "closed", "link", "device", "cancelled", "masked",
    "excluded" or "partition". `ranks` are those at fault; for a link, its sender and its receiver. `round` counts the
    group's exchanges, and `step` is "plan", "dispatch" or "combine". What is not known is empty or 0.
    """

    def __init__(
        self, message: str, ranks: Iterable[int] = (), *, cause: str = "", round: int = 0, step: str = ""
    ) -> None:
        super().__init__(message if message.startswith("shunter: ") else f"shunter: {message}")
        self.ranks = tuple(ranks)
        self.cause, self.round, self.step = cause, round, step


class RefusedError(ShunterError):
    """A rank could not make the call, or the ranks disagree on it. The group stays usable."""


class BrokenError(ShunterError):
    """A round did not complete. All ranks get the same diagnosis, and every later call fails until they recover."""


class MixedRoutingError(RefusedError):
    """Some ranks counted a plan from ids, and others from a matrix of tokens and ranks. All of them get this error."""


class MisuseError(ShunterError, AssertionError):
    """A mistake for which DeepEP raises AssertionError."""


def reason_of(error: BaseException) -> str:
    """Returns an error's text for use inside another message."""
    if isinstance(error, ShunterError):
        return str(error).removeprefix("shunter: ")
    return f"{type(error).__name__}: {error}"
