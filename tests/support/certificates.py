"""Self-signed certificates for 127.0.0.1, made by the openssl program."""

import subprocess
from pathlib import Path


def write_certificate(folder: Path, name: str, password: str | None = None) -> tuple[Path, Path]:
    """Writes NAME.crt and NAME.key, and returns their paths."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-passout", f"pass:{password}"] if password else ["-nodes"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    return certificate, key
