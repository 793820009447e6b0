"""The HTTP client for webhooks. Simulations replace it through `Environment.post`."""

from collections.abc import Mapping

import aiohttp

from raftsched.errors import InvalidArgument, Unavailable

TIMEOUT_S = 10
# These statuses reject the body, so sending it again is useless. Any other, such as 401 or 404, is
# about the endpoint, which will accept the same notices once it is fixed.
_REJECTIONS = 400, 409, 413, 422


async def post(url: str, headers: Mapping[str, str], body: bytes) -> None:
    """Raises InvalidArgument if the body is rejected, and Unavailable if it is worth another try.

    No redirect is followed. An error names only its kind, since a URL may be a secret.
    """
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S)) as session,
            session.post(url, headers=headers, data=body, allow_redirects=False) as answer,
        ):
            status = answer.status
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise Unavailable(f"the call failed: {type(error).__name__}") from None
    if status >= 300:
        kind = InvalidArgument if status in _REJECTIONS else Unavailable
        raise kind(f"it answered with status {status}")
