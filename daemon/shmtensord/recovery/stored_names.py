"""The names of segments in the fd store. The supervisor imports this, so it needs no library."""

import re

ON_GPU = "g"  # the first letter, for a segment on a GPU
_OF_A_SEGMENT = re.compile(r"s[0-9a-f]{1,4}|g[\w-]{4}")


def is_segment(name: str) -> bool:
    return bool(_OF_A_SEGMENT.fullmatch(name))
