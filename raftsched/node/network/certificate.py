"""The node's TLS certificate, which is reloaded when its files change and warns before expiry."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from pathlib import Path

from raftsched.certificates import files
from raftsched.certificates.authority import BACKDATED
from raftsched.certificates.bundle import Bundle, Holder, instant, spell, verify
from raftsched.errors import InvalidArgument
from raftsched.limits import CERTIFICATE_WARNING_US, HOUR_US, SECOND_US
from raftsched.log import log
from raftsched.timing.clock import Clock

CHECK_S = 1
_REPEAT_WARNING_US = HOUR_US


class NodeCertificate:
    """Unusable files are an error at startup. Later they raise an alarm, and the old ones serve."""

    def __init__(self, directory: Path, clock: Clock) -> None:
        self._directory = directory
        self._clock = clock
        self._fault = ""
        self._take(Bundle.read(directory))

    @property
    def expires_us(self) -> int:
        return int(self._first_to_expire.not_valid_after_utc.timestamp()) * SECOND_US

    @property
    def alarm(self) -> str:
        if self._fault:
            return f"certificate cannot be reloaded, so the last one stays in use: {self._fault}"
        first, now = self._first_to_expire, self._now()
        end = first.not_valid_after_utc
        lifetime = end - first.not_valid_before_utc - BACKDATED
        if end - now > min(timedelta(microseconds=CERTIFICATE_WARNING_US), lifetime / 4):
            return ""
        what = "certificate" if first == self.bundle.chain[0] else "certificate authority"
        return f"{what} {'expired' if end < now else 'expires'} at {spell(end)}; renew it"

    async def follow(self, on_change: Callable[[Bundle], Awaitable[None]]) -> None:
        """Reloads the files as they change, and calls `on_change` with the replaced bundle."""
        warned, warned_us = "", 0
        while True:
            alarm, now_us = self.alarm, self._clock.monotonic_us()
            if alarm and (alarm != warned or now_us - warned_us > _REPEAT_WARNING_US):
                log.warning("certificate alarm", alarm=alarm)
                warned, warned_us = alarm, now_us
            await asyncio.sleep(CHECK_S)
            before = self.bundle
            self._reload()
            if self.bundle is not before:
                log.info("certificate reloaded", expires=spell(instant(self.expires_us)))
                await on_change(before)

    def _reload(self) -> None:
        try:
            # Only the certificates are compared. Reading a key can take tens of milliseconds, and a
            # new key always comes with a new certificate.
            names = files.CERTIFICATE, files.AUTHORITIES
            found = [files.read_certificates(self._directory / name) for name in names]
            if found != [self.bundle.chain, self.bundle.authorities]:
                self._take(Bundle.read(self._directory))
            self._fault = ""
        except InvalidArgument as error:
            self._fault = error.message

    def _take(self, bundle: Bundle) -> None:
        try:
            first_to_expire = verify(bundle.chain, Holder.NODE, bundle.authorities, self._now())
            accepting = self._context(bundle, ssl.PROTOCOL_TLS_SERVER)
            dialling = self._context(bundle, ssl.PROTOCOL_TLS_CLIENT)
            serving = self._context(bundle, ssl.PROTOCOL_TLS_SERVER)
            serving.verify_mode = ssl.CERT_NONE
        except (InvalidArgument, OSError) as error:
            raise InvalidArgument(f"{self._directory / files.CERTIFICATE}: {error}") from None
        self.bundle, self._first_to_expire = bundle, first_to_expire
        self.accepting, self.dialling = accepting, dialling
        self.serving = serving  # for the HTTP port

    def _context(self, bundle: Bundle, side: int) -> ssl.SSLContext:
        """A TLS context for links between nodes."""
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        # Every node is trusted alike, and may move, so the link checks only that it is a node.
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=files.encode_certificates(bundle.authorities).decode())
        context.load_cert_chain(self._directory / files.CERTIFICATE, self._directory / files.KEY)
        return context

    def _now(self) -> datetime:
        return instant(self._clock.wall_us())
