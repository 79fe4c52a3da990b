"""Exceptions whose messages are shown to users."""


class MenobitError(Exception):
    """The request cannot be carried out. The message names the cause."""


class ResumableError(MenobitError):
    """A failure that keeps the work directory, so that the next run resumes from it."""
