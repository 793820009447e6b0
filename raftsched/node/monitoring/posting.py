"""Calls a webhook over the real network."""

from collections.abc import Mapping

import aiohttp

from raftsched.errors import Unavailable

TIMEOUT_S = 10


async def post(url: str, headers: Mapping[str, str], body: bytes) -> None:
    """No redirect is followed. An error names only its kind, since a URL may be a secret."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session,
            session.post(url, headers=headers, data=body, allow_redirects=False) as answer,
        ):
            if answer.status >= 300:
                raise Unavailable(f"it answered with status {answer.status}")
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise Unavailable(f"the call failed: {type(error).__name__}") from None
