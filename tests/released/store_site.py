"""Generates `stored_site`. Run it as a script, with PYTHONPATH set to a checkout of commit b6745b1."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import requests
from store import serve_camera_and_webhook

STORED_SITE_DIRECTORY = Path(__file__).parent / "stored_site"
RUN_DURATION_S = 25
CHECKED_HEADS = [[0.3, 0.4], [0.6, 0.5]]


def store_site():
    """Run the site, check one frame, and save the API's responses and the exported history as expected values."""
    command = [sys.executable, "-m", "runtime.stream", "--config", "site.yaml"]
    with serve_camera_and_webhook(webhook_status=200) as (variables, _):
        environment = os.environ | variables
        process = subprocess.Popen(
            command, cwd=STORED_SITE_DIRECTORY, env=environment, stderr=subprocess.PIPE, text=True
        )
        url = next(match[1] for line in process.stderr if (match := re.search(r"(http://127.0.0.1:\d+)/$", line)))
        time.sleep(RUN_DURATION_S)
        frame_id = requests.post(f"{url}/api/freeze?camera=hall").json()["id"]
        requests.post(f"{url}/api/checks", json={"id": frame_id, "heads": CHECKED_HEADS}).raise_for_status()
        responses = {route: requests.get(f"{url}/api/{route}").json() for route in ("state", "alarms")}
        responses["snapshot_url"] = variables["CAMERA"]
        process.terminate()
        process.communicate()
    (STORED_SITE_DIRECTORY / "responses.json").write_text(json.dumps(responses, indent=1) + "\n")
    export_command = [sys.executable, "-m", "runtime.history", "history.db"]
    exported_csv = subprocess.check_output(export_command, cwd=STORED_SITE_DIRECTORY)
    (STORED_SITE_DIRECTORY / "history-counts.csv").write_bytes(exported_csv)
    (STORED_SITE_DIRECTORY / "state" / "running.lock").unlink()
    for sidecar_path in STORED_SITE_DIRECTORY.glob("history.db*-*"):
        sidecar_path.unlink()


if __name__ == "__main__":
    store_site()
