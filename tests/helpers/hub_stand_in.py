"""A local stand-in for the part of the Hugging Face Hub's API that its real client uses to push and to download."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_token_of_a_test"
REPO = r"([\w.-]+/[\w.-]+)"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.large = f"http://127.0.0.1:{self.server_port}", {}
        self.commits, self.private = {}, set()  # For each repository, each commit's files, oldest first.

    def commit(self, repo, files):
        commits = self.commits.setdefault(repo, {})
        commits[sha := hashlib.sha1(f"{repo}{len(commits)}".encode()).hexdigest()] = files
        return sha

    def files(self, repo):
        return list(self.commits[repo].values())[-1]


class Refusal(Exception):
    pass


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.signed_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        routes = {
            r"POST /api/repos/create": self.create,
            r"POST /api/validate-yaml": dict,
            rf"POST /api/models/{REPO}/preupload/main": self.preupload,
            rf"POST /{REPO}.git/info/lfs/objects/batch": self.batch,
            r"PUT /large/(\w+)": lambda oid: self.server.large.update({oid: self.body}) or {},
            rf"POST /api/models/{REPO}/commit/main": self.commit,
            rf"GET /api/models/{REPO}(?:/revision/(.+))?": self.describe,
            rf"GET /api/models/{REPO}/tree/(\w+)": self.tree,
            rf"(?:GET|HEAD) /{REPO}/resolve/(\w+)/(.+)": self.resolve,
        }
        call, self.more, status = f"{self.command} {unquote(urlsplit(self.path).path)}", {}, 200
        try:
            if self.command == "POST" and not self.signed_in:
                raise Refusal(401, "")
            found = ((route, re.fullmatch(pattern, call)) for pattern, route in routes.items())
            route, match = next((pair for pair in found if pair[1]), (None, None))
            if not route:
                raise Refusal(404, "")
            result = route(*match.groups())
        except Refusal as refusal:
            (status, self.more["X-Error-Code"]), result = refusal.args, {"error": "refused"}
        content = result if isinstance(result, bytes) else json.dumps(result).encode()
        self.send_response(status)
        for name, value in (self.more | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass

    def at(self, repo, revision):
        if repo not in self.server.commits or (repo in self.server.private and not self.signed_in):
            raise Refusal(401, "RepoNotFound")
        commits = self.server.commits[repo]
        if (sha := list(commits)[-1] if revision in (None, "main") else revision) not in commits:
            raise Refusal(404, "RevisionNotFound")
        return sha, commits[sha]

    def create(self):
        wanted = json.loads(self.body)
        if (repo := f"{wanted['organization']}/{wanted['name']}") not in self.server.commits:
            self.server.commit(repo, {".gitattributes": b""})
            self.server.private |= {repo} if wanted.get("private") or wanted.get("visibility") == "private" else set()
        return {"url": f"{self.server.url}/{repo}"}

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def batch(self, repo):
        objects = json.loads(self.body)["objects"]
        places = [{"actions": {"upload": {"href": f"{self.server.url}/large/{own['oid']}"}}} for own in objects]
        return {"transfer": "basic", "objects": [own | place for own, place in zip(objects, places, strict=True)]}

    def commit(self, repo):
        files = dict(self.at(repo, None)[1])
        for kind, value in (json.loads(line).values() for line in self.body.splitlines()):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                large = kind == "lfsFile"
                files[value["path"]] = self.server.large[value["oid"]] if large else base64.b64decode(value["content"])
        sha = self.server.commit(repo, files)
        return {"commitOid": sha, "commitUrl": f"{self.server.url}/{repo}/commit/{sha}"}

    def describe(self, repo, revision):
        sha, files = self.at(repo, revision)
        siblings = [{"rfilename": name} for name in files]
        return {"id": repo, "sha": sha, "private": repo in self.server.private, "siblings": siblings}

    def tree(self, repo, revision):
        return [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in self.at(repo, revision)[1].items()
        ]

    def resolve(self, repo, revision, name):
        sha, files = self.at(repo, revision)
        self.more |= {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(files[name]).hexdigest()}"'}
        return files[name]
