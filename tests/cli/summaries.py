"""Reads the summary that `run` ends with."""

import re


def taken_over(stderr):
    """The count of each class."""
    (listed,) = re.findall(r"cudakern: took over(?:, in \d+ processes,)?(.*(?:\n  .*)*)", stderr)
    return {name: int(count) for count, name in re.findall(r"(\d+) (\w+)", listed)}
