"""Authenticates an operator by a short-lived JWT that carries their certificate.

The JWT is signed with the certificate's key. Mutual TLS cannot be used instead, since grpcio asks
either every client for a certificate or none.
"""

import base64
from datetime import datetime

import jwt
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding

from raftsched.certificates.bundle import Bundle, Holder, name_of, verify
from raftsched.errors import InvalidArgument, Unauthenticated
from raftsched.limits import OPERATOR_PROOF_US, SECOND_US

_AUDIENCE = "raftsched"
_LIFETIME_S = OPERATOR_PROOF_US // SECOND_US
_MALFORMED = (
    jwt.PyJWTError,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
    UnsupportedAlgorithm,
    LookupError,
    TypeError,
    ValueError,
)


def sign(operator: Bundle, now: datetime) -> str:
    chain = [base64.b64encode(each.public_bytes(Encoding.DER)).decode() for each in operator.chain]
    claims = {"aud": _AUDIENCE, "exp": int(now.timestamp()) + _LIFETIME_S}
    return jwt.encode(claims, operator.key, _algorithm(operator.key.public_key()), {"x5c": chain})


def check(proof: str, authorities: list[x509.Certificate], now: datetime) -> str:
    """Verifies a proof, and returns the operator's name."""
    try:
        encoded = jwt.get_unverified_header(proof)["x5c"]
        chain = [x509.load_der_x509_certificate(base64.b64decode(each)) for each in encoded]
        verify(chain, Holder.OPERATOR, authorities, now)
        key = chain[0].public_key()
        if not isinstance(key, ec.EllipticCurvePublicKey | rsa.RSAPublicKey):
            raise InvalidArgument("the certificate must have an ECDSA or RSA key")
        # The expiry is checked below, by the node's clock. PyJWT would use the system's.
        claims = jwt.decode(
            proof, key, [_algorithm(key)], {"verify_exp": False}, audience=_AUDIENCE
        )
        is_current = 0 <= claims["exp"] - int(now.timestamp()) <= 2 * _LIFETIME_S
    except InvalidArgument as error:
        raise Unauthenticated(error.message, "BAD_CERTIFICATE") from None
    except _MALFORMED:
        raise Unauthenticated("the token is not one of this cluster's") from None
    if not is_current:
        raise Unauthenticated(
            f"the caller's clock is over {_LIFETIME_S} s from the node's, or its proof is old",
            "BAD_CERTIFICATE",
        )
    return name_of(chain[0])


def _algorithm(key: ec.EllipticCurvePublicKey | rsa.RSAPublicKey) -> str:
    if isinstance(key, rsa.RSAPublicKey):
        return "RS256"
    return {384: "ES384", 521: "ES512"}.get(key.curve.key_size, "ES256")
