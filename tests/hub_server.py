"""Enough of the Hub's HTTP interface, on loopback, for the real clients to push and load."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import yaml


@dataclass
class StoredRepo:
    private: bool
    read_only: bool = False
    token: str = ""
    # Each commit maps a path to the SHA-256 of its content.
    commits: dict = field(default_factory=lambda: {"0" * 39 + "1": {}})

    @property
    def head(self):
        return next(reversed(self.commits))


class HubServer(ThreadingHTTPServer):
    """`commit_faults` holds a status, or a function to call first, for each of the next commits.

    `faults` holds a part of a path with the status and headers of an HTML reply, or alone to drop the connection.
    """

    daemon_threads = True

    def __init__(self, storage):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.storage, self.repos, self.commit_faults, self.requests = storage, {}, [], []
        self.faults = []
        storage.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def store(self, content):
        digest = hashlib.sha256(content).hexdigest()
        (self.storage / digest).write_bytes(content)
        return digest

    def files(self, name):
        """The content of each file of `datasets/<id>` or `models/<id>`."""
        repo = self.repos[name]
        return {path: (self.storage / digest).read_bytes() for path, digest in repo.commits[repo.head].items()}

    def put(self, name, files, private=False):
        """Commit files, as their owner would by other means."""
        repo = self.repos.setdefault(name, StoredRepo(private))
        self.add_commit(repo, repo.commits[repo.head] | {path: self.store(each) for path, each in files.items()})

    def add_commit(self, repo, tree):
        repo.commits[hashlib.sha1(repr((repo.head, tree)).encode()).hexdigest()] = tree


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def missing(self, code, **headers):
        self.reply({"error": code}, 404, X_Error_Code=code, **headers)

    def handle_any(self):
        hub, url = self.server, urlsplit(self.path)
        path, self.query = unquote(url.path), parse_qs(url.query)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append((self.command, path))
        if path == "/api/whoami-v2":
            return self.reply({"name": "me"})
        if (fault := next((each for each in hub.faults if each[0] in path), None)) is not None:
            hub.faults.remove(fault)
            self.close_connection = len(fault) == 1
            return None if self.close_connection else self.reply(b"<html>Bad gateway</html>", fault[1], **fault[2])
        if path == "/api/validate-yaml":
            return self.reply({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path.startswith("/lfs/"):
            return self.reply(hub.store(self.body))
        if path.endswith(".git/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{hub.url}/lfs/object"}}}
            objects = json.loads(self.body)["objects"]
            return self.reply({"objects": [o if (hub.storage / o["oid"]).exists() else o | upload for o in objects]})
        match = re.fullmatch(
            r"(?:/api)?(?:/(datasets|models))?/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?", path
        )
        if not match or (repo := hub.repos.get(f"{match[1] or 'models'}/{match[2]}")) is None:
            return self.missing("RepoNotFound")
        if repo.token and self.headers.get("Authorization") != f"Bearer {repo.token}":
            return self.missing("RepoNotFound")
        if match[3] == "auth-check":
            return self.reply({}, 403 if match[4] == "write" and repo.read_only else 200)
        commit = repo.head if match[4] in (None, "main") else match[4]
        if commit not in repo.commits:
            return self.missing("RevisionNotFound")
        self.repo, self.repo_id, self.commit_id, self.tree = repo, match[2], commit, repo.commits[commit]
        return getattr(self, f"on_{(match[3] or 'revision').replace('-', '_')}")(match[5] or "")

    do_GET = do_HEAD = do_POST = do_PUT = handle_any

    def create(self, request):
        kind, repo_id = request.get("type") or "model", f"{request.get('organization') or 'me'}/{request['name']}"
        existed = f"{kind}s/{repo_id}" in self.server.repos
        self.server.repos.setdefault(f"{kind}s/{repo_id}", StoredRepo(request.get("visibility") == "private"))
        url = f"{self.server.url}/{'datasets/' if kind == 'dataset' else ''}{repo_id}"
        self.reply({"url": url}, 409 if existed else 200)

    def entry(self, path):
        size = (self.server.storage / self.tree[path]).stat().st_size
        return {"type": "file", "path": path, "size": size, "oid": self.tree[path][:40]}

    def on_revision(self, _):
        card = (self.server.storage / self.tree["README.md"]).read_text() if "README.md" in self.tree else ""
        header = yaml.safe_load(card.split("---\n")[1]) if card.startswith("---") else None
        siblings = [{"rfilename": path} for path in self.tree]
        info = {"id": self.repo_id, "sha": self.commit_id, "private": self.repo.private, "siblings": siblings}
        self.reply(info | {"cardData": header})

    def on_tree(self, folder):
        prefix = f"{folder}/" if folder else ""
        below = [path.removeprefix(prefix) for path in self.tree if path.startswith(prefix)]
        if folder and not below:
            return self.missing("EntryNotFound")
        folders = {name[: slash.start()] for name in below for slash in re.finditer("/", name)}
        deep = self.query.get("recursive", ["false"])[0].lower() == "true"
        entries = [
            {"type": "directory", "path": prefix + name, "oid": "0"} for name in folders if deep or "/" not in name
        ]
        return self.reply(entries + [self.entry(prefix + name) for name in below if deep or "/" not in name])

    def on_paths_info(self, _):
        paths = parse_qs(self.body.decode()).get("paths", [])
        self.reply([self.entry(path) for path in paths if path in self.tree])

    def on_resolve(self, path):
        if path not in self.tree:
            return self.missing("EntryNotFound", X_Repo_Commit=self.commit_id)
        content = (self.server.storage / self.tree[path]).read_bytes()
        headers = {"ETag": f'"{self.tree[path]}"', "X_Repo_Commit": self.commit_id, "Accept_Ranges": "bytes"}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
            return self.reply(
                content[start : end + 1], 206, Content_Range=f"bytes {start}-{end}/{len(content)}", **headers
            )
        return self.reply(content, **headers)

    def on_preupload(self, _):
        def mode(path):
            return "lfs" if path.endswith((".parquet", ".safetensors", ".png")) else "regular"

        files = json.loads(self.body)["files"]
        self.reply(
            {"files": [{"path": f["path"], "uploadMode": mode(f["path"]), "shouldIgnore": False} for f in files]}
        )

    def on_commit(self, _):
        hub = self.server
        fault = hub.commit_faults.pop(0) if hub.commit_faults else None
        if isinstance(fault, int):
            return self.reply({"error": "injected"}, fault)
        if fault:
            fault()
        header, *operations = map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", self.repo.head) != self.repo.head:
            return self.reply({"error": "A commit has happened since."}, 412)
        tree = dict(self.repo.commits[self.repo.head])
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "deletedFile":
                del tree[value["path"]]
            else:
                tree[value["path"]] = value.get("oid") or hub.store(base64.b64decode(value["content"]))
        hub.add_commit(self.repo, tree)
        kind = "datasets/" if "/datasets/" in self.path else ""
        url = f"{hub.url}/{kind}{self.repo_id}/commit/{self.repo.head}"
        return self.reply({"commitUrl": url, "commitOid": self.repo.head})
