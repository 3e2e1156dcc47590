"""Serves `www` on loopback, with the faults in `faults.json`, and prints its port.

A fault is [pattern, status, count]: the next `count` requests that match `pattern` get `status`, or
a truncated body if that is 0. The pattern is matched against "METHOD PATH RANGE". `www/city` is
also an S3 bucket without list permission, and files in `www/whole` are sent without ranges.
"""

import http.server
import json
import re
import threading
from pathlib import Path
from urllib.parse import urlsplit

LOCK = threading.Lock()


def take_fault(request):
    with LOCK:
        with Path("requests.log").open("a") as log:
            print(request, file=log)
        faults = json.loads(Path("faults.json").read_text())
        for fault in faults:
            if fault[2] and re.search(fault[0], request):
                fault[2] -= 1
                Path("faults.json").write_text(json.dumps(faults))
                return fault[1]
    return None


class UnreliableHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name = urlsplit(self.path).path  # as a proxy, it receives the whole URL
        path = Path(f"www{name}")
        status = take_fault(f"{self.command} {self.path} {self.headers['Range']}")
        if status or not path.is_file():
            return self.send_body(status or (403 if name.startswith("/city") else 404), b"", {})
        data = path.read_bytes()
        headers = {"Last-Modified": self.date_time_string(path.stat().st_mtime)}
        if not self.headers["Range"] or name.startswith("/whole"):
            return self.send_body(200, data, headers, is_truncated=status == 0)
        start, end, *_ = *map(int, re.findall(r"\d+", self.headers["Range"])), len(data)
        part = data[start : end + 1]
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return self.send_body(206, part, headers, is_truncated=status == 0)

    do_HEAD = do_GET

    def send_body(self, status, body, headers, is_truncated=False):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_truncated else body)


http.server.ThreadingHTTPServer.request_queue_size = 64
with http.server.ThreadingHTTPServer(("127.0.0.1", 0), UnreliableHandler) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
