"""A model hub on loopback with one repository, as far as the hub's client needs one."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, hf_api


@contextmanager
def model_hub(repository, files, cache, monkeypatch):
    """Yields the list of the files that have been downloaded."""
    downloads = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.partition(f"/{repository}/resolve/")[2].partition("/")[2]
            listed = [{"type": "file", "path": path, "size": len(own), "oid": "0"} for path, own in files.items()]
            content = files[name] if name else json.dumps(listed).encode()
            self.send_response(200 if repository in self.path else 404)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()
            return name, content

        def do_GET(self):
            name, content = self.do_HEAD()
            downloads.extend(filter(None, [name]))
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        threading.Thread(target=server.serve_forever).start()
        try:
            yield downloads
        finally:
            server.shutdown()
