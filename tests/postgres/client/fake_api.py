"""A fake of the export-key routes that serves a finished export, with fault injection.

The routes and the files share one origin.
"""

import json
import re
from contextlib import suppress

from tests.support.fake_server import FakeHandler, FakeServer

EXPORT_KEY = "xk_test"
JOBS_PATH = "/v1/exports/full-jobs"


class FakeApiServer(FakeServer):
    def __init__(self, export_directory):
        super().__init__(FakeApiHandler)
        self.manifest = json.loads((export_directory / "manifest.json").read_text())
        self.parts = {part["number"]: (export_directory / part["name"]).read_bytes() for part in self.manifest["parts"]}
        self.job_responses = {}  # by job id: the responses to successive polls; the last one repeats
        self.new_job_responses = [{"status": "succeeded"}]
        self.part_requests = []  # (part number, offset)


class FakeApiHandler(FakeHandler):
    def do_GET(self):
        with suppress(ConnectionError):
            if faults := self.server.faults.get(self.path):
                faults.pop(0)(self)
            elif self.path.startswith("/store/"):
                self.send_part()
            elif self.headers["Authorization"] != f"Bearer {EXPORT_KEY}":
                self.send_api_error(401, "KEY_INVALID", "Ask the admin for a new key.")
            else:
                self.route_request()

    def route_request(self):
        if (self.command, self.path) == ("POST", JOBS_PATH):
            job_id = f"job-{len(self.server.job_responses) + 1}"
            self.server.job_responses[job_id] = list(self.server.new_job_responses)
            return self.send_json(202, {"id": job_id, "status": "queued"})
        match = re.fullmatch(rf"{JOBS_PATH}/([^/]+)(?:/parts/(\d+)|(/manifest.json))?", self.path)
        if not match or match[1] not in self.server.job_responses:
            return self.send_api_error(404, "NOT_FOUND", "No such job.")
        job_id, part_number, manifest_path = match.groups()
        if part_number:
            return self.send_body(302, b"", Location=f"{self.server.url}/store/{part_number}")
        if manifest_path:
            return self.send_json(200, self.server.manifest)
        responses = self.server.job_responses[job_id]
        return self.send_json(200, {"id": job_id, **(responses.pop(0) if responses[1:] else responses[0])})

    def send_part(self, *, transform=lambda body: body, max_bytes=None, supports_ranges=True):
        if self.headers["Authorization"]:
            return self.send_body(400, b"Only one auth mechanism allowed")
        part_number = int(self.path.removeprefix("/store/"))
        range_header = self.headers["Range"] if supports_ranges else None
        offset = int(re.fullmatch(r"bytes=(\d+)-", range_header)[1]) if range_header else 0
        self.server.part_requests.append((part_number, offset))
        return self.send_body(206 if offset else 200, transform(self.server.parts[part_number])[offset:], max_bytes)
