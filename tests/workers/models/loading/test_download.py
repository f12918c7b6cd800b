"""Tests of downloading a pretrained model. A server on loopback plays the hub."""

import hashlib
import http.server
import json
import threading

import huggingface_hub.constants
import pytest

from workers.liveness import progress
from workers.models.loading.pretrained import PretrainedCheckpoint

COMMIT = "0" * 40


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    files = {file.name: file.read_bytes() for file in checkpoint().iterdir()}
    listing = [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            about = {"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            name = self.path.partition("?")[0].rpartition("/")[2]
            content = files.get(name) or json.dumps(listing if "/tree/" in self.path else about).encode()
            self.send_response(200)
            headers = {
                "X-Repo-Commit": COMMIT,
                "ETag": hashlib.sha1(content).hexdigest(),
                "Content-Length": len(content),
            }
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "DOWNLOAD_CHUNK_SIZE": 2**14}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield files
        server.shutdown()


def test_a_download_counts_as_progress_within_each_file(hub):
    """Without progress reports, the watchdog would end a run whose other nodes are still fetching the model."""
    opened = PretrainedCheckpoint("org/model")
    before = progress.count()
    assert opened.weights.files[0].read_bytes() == hub["model.safetensors"]
    assert progress.count() - before >= len(hub["model.safetensors"]) // 2**14
