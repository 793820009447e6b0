"""Bearer tokens. Each is stored twice: by its secret's digest for lookups, and by its name."""

from itertools import islice

from msgspec import Struct, structs

from raftsched import limits
from raftsched.core.catalog.records import CatalogCommand, CatalogQuery, Edit, Reader, RecordKind
from raftsched.errors import AlreadyExists, FailedPrecondition, NotFound
from raftsched.storage import keys
from raftsched.tokens import Role


class Token(Struct, frozen=True, omit_defaults=True):
    name: str
    digest: str
    roles: tuple[Role, ...]
    tenants: tuple[str, ...] = ()
    queues: tuple[str, ...] = ()
    creator: str = ""
    created_us: int = 0
    expires_us: int = 0
    page_key: bytes = b""  # seals its page tokens, if the token is limited to some queues


TOKENS = RecordKind("token", Token)  # by (digest,)
_BY_NAME = RecordKind("token-name", Token, cached=False)
# The prefixes of every storage key that belongs to tokens, including their counts.
KEY_PREFIXES = tuple(
    prefix
    for kind in (TOKENS, _BY_NAME)
    for prefix in (kind.key(), keys.catalog_record(keys.RECORD_COUNTS, kind.name))
)


class CreateToken(CatalogCommand[Token], tag="token.create"):
    token: Token
    lifetime_us: int

    def apply(self, edit: Edit) -> Token:
        name, digest = self.token.name, self.token.digest
        if (known := edit.get(_BY_NAME, (name,))) and known.digest == digest:
            return known
        if known or edit.get(TOKENS, (digest,)):
            raise AlreadyExists(f"there is a token {f'{name!r}' if known else 'with that secret'}")
        if edit.count(TOKENS) >= limits.MAX_TOKENS:
            raise FailedPrecondition(
                f"a cluster may have at most {limits.MAX_TOKENS} tokens", "TOO_MANY_TOKENS"
            )
        expires_us = self.lifetime_us and edit.now_us + self.lifetime_us
        token = structs.replace(self.token, created_us=edit.now_us, expires_us=expires_us)
        edit.put(TOKENS, (digest,), token)
        edit.put(_BY_NAME, (name,), token)
        return token


class RevokeToken(CatalogCommand[None], tag="token.revoke"):
    name: str

    def apply(self, edit: Edit) -> None:
        if (token := edit.get(_BY_NAME, (self.name,))) is None:
            raise NotFound(f"there is no token {self.name!r}")
        edit.delete(TOKENS, (token.digest,))
        edit.delete(_BY_NAME, (self.name,))


class ListTokens(CatalogQuery[list[Token]], tag="token.list"):
    after: str
    limit: int

    def answer(self, reader: Reader) -> list[Token]:
        return [token for _, token in islice(reader.scan(_BY_NAME, (), (self.after,)), self.limit)]
