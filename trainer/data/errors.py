class BadRow(Exception):
    """What is wrong with one row. Whoever knows the row's file and number adds them."""
