"""Encrypts page tokens for a caller that may see only some queues.

A plain page token holds the last name that was examined. That name may belong to another queue, and
must not leak.
"""

import base64
from collections.abc import Awaitable, Callable
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from raftsched.errors import InvalidArgument
from raftsched.gateway.call import Call

KEY_BYTES = 32


async def serve_with_encrypted_page_tokens(
    serve: Callable[[Any, Call], Awaitable[Any]], request: Any, call: Call
) -> Any:
    cipher = AESSIV(call.access.page_key)
    if request.page_token:
        try:
            request.page_token = cipher.decrypt(base64.urlsafe_b64decode(request.page_token), None)
        except (ValueError, InvalidTag):
            raise InvalidArgument("page_token must be a next_page_token from this call") from None
    response = await serve(request, call)
    if plain := response.next_page_token:
        response.next_page_token = base64.urlsafe_b64encode(cipher.encrypt(plain.encode(), None))
    return response
