"""An HTTP receiver and an SMTP server on loopback, which record the notifications that they accept."""

import asyncio
import json
import threading
from contextlib import contextmanager
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

URL_SECRET = "s3cr3tT0ken"


@contextmanager
def run_http_receiver():
    """Yield a server that answers with its `status`, and appends the JSON of accepted requests to `messages`.

    A request blocks while the event `responding` is cleared. `url` is an Apprise URL that contains `URL_SECRET`.
    """

    class NotificationHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.request_count += 1
            server.responding.wait()
            status = 413 if message.get("attachments") and server.rejects_images else server.status
            if status == 200:
                server.messages.append(message)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), NotificationHandler) as server:
        server.status, server.messages, server.request_count, server.rejects_images = 200, [], 0, False
        server.responding = threading.Event()
        server.responding.set()
        server.url = f"json://127.0.0.1:{server.server_port}/{URL_SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.responding.set()
            server.shutdown()


@contextmanager
def run_smtp_server():
    """Yield an object with the `messages` and the Apprise `url` of a server that rejects nobody@example.org."""
    smtp_module = pytest.importorskip("aiosmtpd.smtp")
    server = SimpleNamespace(messages=[])

    class MailHandler:
        async def handle_RCPT(self, smtp, session, envelope, address, options):  # noqa: N802
            if address == "nobody@example.org":
                return "550 no such user"
            envelope.rcpt_tos.append(address)
            return "250 OK"

        async def handle_DATA(self, smtp, session, envelope):  # noqa: N802
            server.messages.append(message_from_bytes(envelope.content, policy=policy.default))
            return "250 OK"

    def authenticate_user(smtp, session, envelope, mechanism, login):
        return smtp_module.AuthResult(success=login.password == URL_SECRET.encode(), handled=False)

    def create_protocol():
        return smtp_module.SMTP(
            MailHandler(), hostname="localhost", authenticator=authenticate_user, auth_require_tls=False
        )

    loop = asyncio.new_event_loop()
    listener = loop.run_until_complete(loop.create_server(create_protocol, "127.0.0.1", 0))
    port = listener.sockets[0].getsockname()[1]
    server.url = f"mailto://site:{URL_SECRET}@127.0.0.1:{port}?from=site@example.org&to=duty@example.org"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield server
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        listener.close()
        loop.close()
