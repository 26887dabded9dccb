"""Whose fault it is: the entry's costs points, and the judge's gives no grade at all."""


class JudgeError(Exception):
    """The judge cannot do its job: a bad suite, no such device, a reference that fails."""


class EntryError(Exception):
    """The entry failed a step. The message is the cause, in one line."""
