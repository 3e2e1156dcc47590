"""Serves `www` on loopback, and prints its port. GDAL holds the GIL, so a thread would not do."""

import base64
import functools
import http.server
import re
import sys
from pathlib import Path

SECRET = sys.argv[1]


class Guarded(http.server.SimpleHTTPRequestHandler):
    """Requires a password or token, lists no directories, and serves ranges except in /whole."""

    def send_head(self):
        password = "Basic " + base64.b64encode(f"ann:{SECRET}".encode()).decode()
        if self.headers["Authorization"] != password and not self.path.endswith(f"=a/{SECRET}"):
            return self.send_error(403)
        path = Path(self.translate_path(self.path))
        range_header = self.headers["Range"]
        if not path.is_file():
            return self.send_error(404)
        if not range_header or self.path.startswith("/whole") or self.command == "HEAD":
            return super().send_head()
        data, (start, end) = path.read_bytes(), map(int, re.findall(r"\d+", range_header))
        part = data[start : end + 1]
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{start + len(part) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        self.wfile.write(part)
        return None

    def log_message(self, *_):
        pass


handler = functools.partial(Guarded, directory="www")
with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
