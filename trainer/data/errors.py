"""The error for a row that cannot be used."""


class BadRow(Exception):
    """One row cannot be used.

    The message gives only the reason. The caller that knows the row's file and index adds them.
    """
