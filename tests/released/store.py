"""Generates `stored`. Run it as a script, with PYTHONPATH set to a checkout of release 0.1.0."""

import itertools
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
from pydantic import BaseModel, SecretStr

STORED_DIRECTORY = Path(__file__).parent / "stored"
TINY_NETWORK = {"encoder": "test_resnet", "width": 8, "memory_channels": 8, "memory_slots": 8}


def convert_to_json_values(value):
    """Convert settings to JSON values, including their secrets."""
    if isinstance(value, BaseModel | dict):
        return {key: convert_to_json_values(part) for key, part in dict(value).items()}
    if isinstance(value, list | tuple):
        return [convert_to_json_values(part) for part in value]
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    return str(value) if isinstance(value, Path) else value


def create_test_image():
    return (np.arange(96 * 128 * 3) ** 2 % 251).astype(np.uint8).reshape(96, 128, 3)


@contextmanager
def serve_camera_and_webhook(webhook_status):
    """Serve demo snapshots and receive events. Yield the variables of running.yaml and the list of received events."""
    from runtime.sources import read_frames

    frames = itertools.islice(read_frames("demo"), 20)
    snapshots, events = itertools.cycle([cv2.imencode(".jpg", frame)[1].tobytes() for frame in frames]), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_body(200, next(snapshots))

        def do_POST(self):
            events.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_body(webhook_status, b"")

        def send_body(self, status, body):
            self.send_response(status)
            self.send_header("Content-Type", "image/jpeg")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield {"CAMERA": f"{url}/snapshot.jpg", "WEBHOOK_URL": url}, events
        finally:
            server.shutdown()


def _run_module(*arguments, **variables):
    command = [sys.executable, "-m", *arguments]
    return subprocess.check_output(command, cwd=STORED_DIRECTORY, env=os.environ | variables)


def _store_site():
    from runtime.site.settings import load_site

    (STORED_DIRECTORY / "site.json").write_text(
        json.dumps(convert_to_json_values(load_site(STORED_DIRECTORY / "site.yaml"))) + "\n"
    )
    with serve_camera_and_webhook(webhook_status=503) as (variables, _):
        _run_module("runtime.stream", "--config", "running.yaml", "--max-frames", "10", **variables)
    (STORED_DIRECTORY / "history-counts.csv").write_bytes(_run_module("runtime.history", "history.db"))
    (STORED_DIRECTORY / "history-events.csv").write_bytes(_run_module("runtime.history", "history.db", "--events"))
    for sidecar_path in STORED_DIRECTORY.glob("history.db-*"):
        sidecar_path.unlink()


def _store_model():
    import torch

    from runtime import Counter
    from train.checkpoint import Checkpoint, save_checkpoint
    from train.model import NetworkConfig, build_network

    for preset in ("edge", "paper"):
        torch.manual_seed(0)
        network = build_network(NetworkConfig.model_validate(TINY_NETWORK | {"preset": preset})).eval()
        for weight in network.parameters():  # no layer may be zero, or the count would not depend on the others
            weight.data += 0.1 * torch.randn_like(weight)
        save_checkpoint(STORED_DIRECTORY / f"{preset}.safetensors", Checkpoint(network))
    _run_module("export.to_onnx", "edge.safetensors", "-o", "edge.onnx")
    with Counter(STORED_DIRECTORY / "edge.onnx", "fp32") as counter:
        (STORED_DIRECTORY / "counts.json").write_text(
            json.dumps({"edge": counter.count(create_test_image()).count}) + "\n"
        )


if __name__ == "__main__":
    _store_site()
    _store_model()
