"""The format of a bearer token's secret, and the roles that a token can have."""

import hashlib
import re
import secrets
from enum import StrEnum

# The prefix lets people and secret scanners recognise a token.
_PREFIX = "rst_"
_SECRET = re.compile(rf"{_PREFIX}[A-Za-z0-9_-]{{43}}")


class Role(StrEnum):
    """What a token may do. docs/security.md lists the calls of each."""

    ADMIN = "admin"
    PRODUCER = "producer"
    WORKER = "worker"
    VIEWER = "viewer"


def new_secret() -> str:
    return _PREFIX + secrets.token_urlsafe(32)


def is_secret(text: str) -> bool:
    return _SECRET.fullmatch(text) is not None


def digest_of(secret: str) -> str:
    """The hash that the cluster stores in place of the secret.

    A secret has 256 random bits, so a slow password hash would add nothing.
    """
    return hashlib.sha256(secret.encode()).hexdigest()
