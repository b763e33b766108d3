"""A stand-in for the hub on a loopback port, with just the routes that loading a model or a data set uses."""

import hashlib
import json
import re
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import pytest
from huggingface_hub import constants

NAME = "team/thing"


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        path = urlsplit(self.path).path
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, unquote(path)))
        route = re.fullmatch(rf".*/{NAME}(?:/(revision|resolve|tree|paths-info)/([^/]+)/?(.*))?", path)
        revisions = self.server.revisions
        folders = revisions | {commit_of(folder): folder for folder in revisions.values()}
        if not (route and (folder := folders.get(unquote(route[2] or "main")))):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        kind, target, headers = route[1], folder / unquote(route[3] or ""), {"X-Repo-Commit": commit_of(folder)}
        if not target.exists():
            return self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        if kind == "resolve":
            content = target.read_bytes()
            headers["ETag"] = f'"{hashlib.sha1(content).hexdigest()}"'
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.reply(206, content[int(span[1]) : int(span[2]) + 1], headers)
            return self.reply(200, content, headers)
        files = [
            {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": commit_of(file)}
            for file in sorted(target.iterdir())
        ]
        siblings = [{"rfilename": file["path"]} for file in files]
        about = {"id": NAME, "sha": commit_of(folder), "siblings": siblings}
        return self.reply(200, json.dumps(files if kind in ("tree", "paths-info") else about).encode(), headers)

    do_GET = do_HEAD = do_POST = answer

    def reply(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(cache, **revisions):
    """Serve a flat folder for each revision of NAME. Meanwhile, no other address can be reached."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.revisions, server.requests = revisions, []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint, resolve = f"http://127.0.0.1:{server.server_port}", socket.getaddrinfo

    def resolve_only_ours(host, port, *options, **named):
        if (host, port) != server.server_address:
            pytest.fail(f"tried to reach {host}:{port}")
        return resolve(host, port, *options, **named)

    def go_offline():
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    server.go_offline = go_offline
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", resolve_only_ours)
        patch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        patch.setattr("transformers.utils.hub._hf_api", None)  # an earlier test's client would keep its address
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            patch.setattr(constants, name, value)
        for name, value in {
            "HF_ENDPOINT": endpoint,
            "HF_DATASETS_CACHE": cache / "datasets",
            "HF_HUB_OFFLINE": False,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        }.items():
            patch.setattr(datasets.config, name, value)
        try:
            yield server
        finally:
            server.shutdown()
            server.server_close()
