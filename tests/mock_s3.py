"""An S3 server on loopback that counts its requests."""

import collections
import contextlib
import logging
import threading

import pytest
from moto.server import DomainDispatcherApplication, create_backend_app
from pyarrow import fs
from werkzeug.serving import make_server


class MockS3:
    def __init__(self):
        self._app, self._requests = DomainDispatcherApplication(create_backend_app), collections.Counter()
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.options = f"endpoint_override=127.0.0.1:{self.server.port}&scheme=http&region=us-east-1"

    def _answer(self, request, respond):
        part = "UploadPart" if "partNumber" in request["QUERY_STRING"] else request["REQUEST_METHOD"]
        self._requests["Copy" if "HTTP_X_AMZ_COPY_SOURCE" in request else part] += 1
        return self._app(request, respond)

    @contextlib.contextmanager
    def counting(self):
        """Yields a counter that holds the block's requests by kind."""
        self._requests = collections.Counter()
        yield self._requests
        self._requests = collections.Counter()

    def url(self, path, keys="key:hunter2@"):
        return f"s3://{keys}bucket/{path}?{self.options}"

    def write(self, path, content):
        with self.fs.open_output_stream(f"bucket/{path}") as file:
            file.write(content)


@contextlib.contextmanager
def serving():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    s3 = MockS3()
    threading.Thread(target=s3.server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"EC2_METADATA_DISABLED": "true", "ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "s"}.items():
            patch.setenv(f"AWS_{name}", value)
        s3.fs = fs.FileSystem.from_uri(s3.url("") + "&allow_bucket_creation=true&allow_delayed_open=true")[0]
        s3.fs.create_dir("bucket")
        yield s3
    s3.server.shutdown()
