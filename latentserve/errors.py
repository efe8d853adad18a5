"""Errors meant for people: each message names the cause and, where there is one, the remedy."""


class LatentServeError(Exception):
    """Base class. The command line prints the message without a traceback."""


class ConfigError(LatentServeError):
    """A flag, checkpoint or machine that cannot work. Raised at start-up."""


class InvalidRequest(LatentServeError):
    """The request is wrong, and sending it again will not help."""


class Overloaded(LatentServeError):
    """A queue or buffer is full. The same request may succeed later."""


class Unavailable(LatentServeError):
    """No worker could serve the request in time."""


class TransferError(LatentServeError):
    """Pages did not arrive whole. A new attempt may succeed."""
