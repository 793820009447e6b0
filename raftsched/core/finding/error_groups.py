"""Puts dead letters in groups: by queue, type, and error apart from its ids and numbers.

A group's id is stored, so these rules are part of the storage format. The patterns use only ASCII
classes, because Unicode's differ between the releases of Python that replicas may run.
"""

import hashlib
import re

MAX_PATTERN_CHARACTERS = 200
GROUP_ID = re.compile(r"[0-9a-f]{16}")

# The name of an exception may have digits, as in `Http404` or `S3Error`.
_EXCEPTION = re.compile(r"(?:[A-Za-z_]\w*\.)*[A-Z]\w*(?:: |$)", re.ASCII)
# What a codec has encoded differs for each task, even if their errors are the same.
_ENCODED = re.compile(r'\{"\$raftsched\.encoded":"[A-Za-z0-9+/=]*(?:"\})?')
_VARIABLE = re.compile(
    r"""
      # A status tells one fault from another, as in "HTTP 429" or "exit code 137", so it stays.
      (?P<status> \b (?i: http (?:\ error)? | status | code | errno | answered | signal )
                  [ :=]{1,2} \d{1,3} (?! [\w-] | \.\d ) )
    | (?<![\w.+-]) [\w.+-]+ @ [\w-]+ (?:\.[\w-]+)+                 # an email address
    | (?<![\w-]) (?:
          [\w-]* \d [\w-]*                                         # any word with a digit
        | (?: [a-f]{8,} | [A-F]{8,} ) (?![\w-])                    # hex that happens to have none
        | [a-z]+ _ (?= [a-z]* [A-Z] ) [A-Za-z]{8,} (?![\w-])       # such as cus_NffrFeUfNV
    )
    """,
    re.ASCII | re.VERBOSE,
)
# A decimal, a time, an address or a list of ids counts as one value.
_SEVERAL = re.compile(r"\*(?:[.,:/+ ]{1,2}\*)+")


def pattern_of(error: str) -> str:
    """The error's first line, with `*` in place of each id or number."""
    line = error.lstrip(" \t\r\n").partition("\n")[0].rstrip(" \t\r")
    line = _ENCODED.sub("[encoded]", line)
    start = found.end() if (found := _EXCEPTION.match(line)) else 0
    rest = _SEVERAL.sub("*", _VARIABLE.sub(lambda each: each["status"] or "*", line[start:]))
    return (line[:start] + rest)[:MAX_PATTERN_CHARACTERS]


def group_of(queue: str, task_type: str, error: str) -> str:
    name = f"{queue}\0{task_type}\0{pattern_of(error)}"
    return hashlib.blake2b(name.encode(), digest_size=8).hexdigest()
