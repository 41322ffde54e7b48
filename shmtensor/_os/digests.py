"""SHA-256 of short texts, without hashlib, whose OpenSSL would add a fifth to the daemon's size."""

import importlib
import importlib.util

_MODULE = next(name for name in ("_sha2", "_sha256", "hashlib") if importlib.util.find_spec(name))
_sha256 = importlib.import_module(_MODULE).sha256


def sha256(data: bytes) -> bytes:
    digest: bytes = _sha256(data).digest()
    return digest
