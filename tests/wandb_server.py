"""As much of a Weights & Biases server as a run needs, on loopback."""

import gzip
import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Run:
    def __init__(self):
        self.history, self.summary, self.ending, self.config = [], "{}", {}, "{}"

    def bucket(self, name):
        return {
            "id": name, "name": name, "displayName": name, "config": self.config,
            "project": {"id": "p", "name": "levelfleet", "entity": {"id": "e", "name": "me"}},
            "summaryMetrics": self.summary, "historyLineCount": len(self.history),
            "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
            "logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]", "tags": [],
            "wandbConfig": '{"t": 1}',
        }  # fmt: skip


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        answer = self.stream(request) if "file_stream" in self.path else self.graphql(**request)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def stream(self, request):
        run, files = self.server.runs[self.path.split("/")[-2]], request.get("files", {})
        run.history += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", ()))
        run.summary = files.get("wandb-summary.json", {"content": [run.summary]})["content"][-1]
        run.ending |= {key: request[key] for key in ("exitcode", "preempting") if key in request}
        return {}

    def graphql(self, query, variables=None, **_):
        runs, name = self.server.runs, (variables or {}).get("name")
        if "upsertBucket" in query:
            run = runs[name := name or variables["id"]]
            run.config = variables.get("config") or run.config
            return {"data": {"upsertBucket": {"bucket": run.bucket(name), "inserted": True}}}
        if "createRunFiles" in query:
            return {"data": {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}}
        if "historyTail" in query:
            return {
                "data": {"model": {"bucket": runs[name].bucket(name) if name in runs else None}}
            }
        viewer = {
            "id": "u",
            "entity": "me",
            "username": "me",
            "flags": "{}",
            "teams": {"edges": []},
        }
        return {"data": {"viewer": viewer, "serverInfo": {"features": []}}}

    def log_message(self, *arguments):
        pass


@contextmanager
def wandb_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.runs, server.url = defaultdict(Run), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()
