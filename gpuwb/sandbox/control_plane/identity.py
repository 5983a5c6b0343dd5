"""A new sandbox's certificates, keys and administrator's token."""

import ipaddress
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gpuwb.sandbox.layout import Layout

TOKENS_FILE = "tokens.csv"
SIGNING_KEY_FILE = "service-accounts.key"


def write_identity(layout: Layout) -> str:
    """Returns the administrator's token."""
    authority_key, server_key = _new_key(None), _new_key(layout.key)
    _new_key(layout.state / SIGNING_KEY_FILE)
    # Python 3.13 verifies strictly, and refuses a chain without key usages and key identifiers.
    signs_certificates = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
    authority = (
        _certificate("gpuwb-sandbox-ca", authority_key, authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(signs_certificates, critical=True)
    )
    server = (
        _certificate("gpuwb-sandbox", server_key, authority_key)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    for path, unsigned in ((layout.authority, authority), (layout.certificate, server)):
        path.write_bytes(unsigned.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    token = secrets.token_hex(24)
    (layout.state / TOKENS_FILE).write_text(f"{token},admin,admin,system:masters\n")
    return token


def _new_key(path: Path | None) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    if path:
        form = serialization.PrivateFormat.TraditionalOpenSSL
        path.write_bytes(key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()))
    return key


def _certificate(
    name: str, key: ec.EllipticCurvePrivateKey, authority_key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "gpuwb-sandbox-ca")]))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), critical=False)
    )
