"""Self-signed TLS certificates for fake cameras."""

import hashlib
import ssl
import subprocess

from tests.support.processes import require_program


class SelfSignedCertificate:
    """Writes a key and a certificate for `alternative_name` to `directory`, and creates a server `context` for them."""

    def __init__(self, directory, alternative_name="IP:127.0.0.1"):
        self.key_path, self.path = directory / "key.pem", directory / "certificate.pem"
        command = [require_program("openssl"), "req", "-x509", "-nodes", "-keyout", self.key_path, "-out", self.path]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
        command += ["-subj", "/CN=camera", "-addext", f"subjectAltName={alternative_name}"]
        subprocess.run(command, check=True, capture_output=True)
        self.fingerprint = hashlib.sha256(ssl.PEM_cert_to_DER_cert(self.path.read_text())).hexdigest()
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(self.path, self.key_path)
