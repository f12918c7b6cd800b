"""Writes the HTML report of a run, or the comparison of several."""
