import contextlib
import os
import re
import socket
import subprocess
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor

import obstore.store
import pytest

from tests.object_server import KEY, SECRET, ObjectServer


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path):
    """No setting of the developer's may lead a request away from 127.0.0.1."""
    for name in list(os.environ):
        if re.match(r"(AWS|GOOGLE|AZURE)_|\w+_proxy$", name, re.I):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user cache"))


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path`, whose folders are also buckets."""
    with ObjectServer(tmp_path) as served:
        yield served


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """Starts the program that $MINIO names, with a bucket `data`, and gives its options."""
    folder = tmp_path_factory.mktemp("minio")
    (folder / "drive" / "data").mkdir(parents=True)
    with socket.socket() as one, socket.socket() as other:
        one.bind(("127.0.0.1", 0)), other.bind(("127.0.0.1", 0))
        address, console = (f"127.0.0.1:{probe.getsockname()[1]}" for probe in (one, other))
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    command = [os.environ["MINIO"], "server", "--quiet", "--address", address]
    with subprocess.Popen(
        [*command, "--console-address", console, folder / "drive"],
        env={"HOME": str(folder), **{f"MINIO_{name}": on for name, on in settings.items()}},
    ) as process:
        try:
            _wait_for(f"http://{address}/minio/health/cluster", process)
            keys = {"access_key_id": KEY, "secret_access_key": SECRET}
            yield {"endpoint": f"http://{address}", "region": "us-east-1", **keys}
        finally:
            process.kill()


def _wait_for(url, process):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), direct.open(url, timeout=5):
            return
        time.sleep(0.1)
    pytest.fail("MinIO did not start")


class Bucket:
    """A folder in a bucket, which `sync` makes equal to the local folder `path`."""

    def __init__(self, path, url, options, real):
        self.path, self.url, self.options, self.real = path, url, options, real
        self.store = obstore.store.from_url(url, **options, client_options={"allow_http": True})

    def sync(self):
        if not self.real:  # the tests' own server reads the folder itself
            return
        files = {str(f.relative_to(self.path)): f for f in self.path.rglob("*") if f.is_file()}
        for meta in self.store.list().collect():
            if meta["path"] not in files:
                self.store.delete(meta["path"])
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda key: self.store.put(key, files[key].read_bytes()), files))


@pytest.fixture
def bucket(request, tmp_path):
    """On a real MinIO under `make test-s3`, and otherwise on the tests' own server."""
    name, real = f"data/{uuid.uuid4().hex}", "MINIO" in os.environ
    (tmp_path / name).mkdir(parents=True)
    options = request.getfixturevalue("minio") if real else request.getfixturevalue("server").s3
    return Bucket(tmp_path / name, f"s3://{name}", options, real)
