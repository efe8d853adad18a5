"""A throw-away certificate authority, with one certificate for 127.0.0.1."""

import shutil
import subprocess
from pathlib import Path

import pytest


def make_certificates(folder):
    """Returns the settings `cluster_ca`, `cluster_cert` and `cluster_key`, in that order."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl on PATH")
    Path(folder).mkdir(exist_ok=True)
    new = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=service -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key "
        "-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:localhost",
    ):
        subprocess.run(f"{new} {options}".split(), cwd=folder, check=True, capture_output=True)
    return {f"cluster_{name}": f"{folder}/{name}.pem" for name in ("ca", "cert", "key")}
