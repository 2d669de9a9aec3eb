"""Downloading and unpacking, against a server on this machine."""

import shutil
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pooch
import pytest

from lightning_modules.data import BankMarketing, CivilComments
from lightning_modules.data.sources import RETRIES, fetch, fetch_unpacked
from tests.lightning_modules import layouts

ARCHIVE = layouts.zipped({"rows.csv": "1,2\n" * 999})
PAGE = b"<!DOCTYPE html><html>Please sign in</html>"


class Publisher(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        content = self.server.files.get(self.path)
        if content is None:
            return self.send_error(404)
        mishap = self.server.mishaps.pop(0) if self.server.mishaps else None
        if mishap == "busy":
            return self.send_error(503)
        content = PAGE if mishap == "page" else content
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: 100 if mishap == "cut" else self.server.hang_up_after])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHMC_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch.core, "time", SimpleNamespace(sleep=lambda seconds: None))
    with HTTPServer(("127.0.0.1", 0), Publisher) as running:
        running.files, running.requests, running.hang_up_after = {}, 0, None
        running.mishaps = []
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def test_a_dataset_is_downloaded_once_with_progress(server, monkeypatch, capsys):
    server.files = {f"/{name}": content for name, content in layouts.bank_marketing().items()}
    monkeypatch.setattr(BankMarketing, "url", f"{server.url}/bank+marketing.zip")
    assert len(BankMarketing().frame) == len(BankMarketing().frame) == layouts.ROWS
    assert server.requests == 1
    assert "100%" in capsys.readouterr().err


def test_a_bundle_is_downloaded_and_unpacked(server, monkeypatch):
    server.files["/blob/"] = layouts.civilcomments()["civilcomments.tar.gz"]
    monkeypatch.setattr(CivilComments, "url", f"{server.url}/blob/")
    assert len(CivilComments().frame) == 50


def test_a_failed_download_says_which_file_to_put_where(server, tmp_path):
    with pytest.raises(FileNotFoundError) as refusal:
        fetch("set", f"{server.url}/rows.zip")
    assert f"{server.url}/rows.zip and save it as {tmp_path}/data/set/rows.zip" in str(
        refusal.value
    )


def test_a_broken_connection_leaves_no_file(server, tmp_path):
    server.files["/rows.zip"], server.hang_up_after = bytes(50_000), 20_000
    with pytest.raises(FileNotFoundError, match="could not be downloaded"):
        fetch("set", f"{server.url}/rows.zip")
    assert list((tmp_path / "data/set").iterdir()) == []
    server.hang_up_after = None
    assert fetch("set", f"{server.url}/rows.zip").stat().st_size == 50_000


@pytest.mark.parametrize("mishap", ["busy", "cut", "page"])
def test_a_download_is_tried_again(server, mishap):
    server.files["/rows.zip"], server.mishaps = ARCHIVE, [mishap] * RETRIES
    assert fetch("set", f"{server.url}/rows.zip").read_bytes() == ARCHIVE
    assert server.requests == RETRIES + 1


@pytest.mark.parametrize("name", ["rows.zip", "rows.csv", "blob/"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PAGE, "a web page"),
        (b"\xef\xbb\xbf\r\n  <HTML>Quota exceeded", "a web page"),
        (b"<?xml version='1.0'?><Error>AccessDenied</Error>", "a web page"),
        (b'{"error": "rate limit"}', "a web page"),
        (b"", "empty"),
        (ARCHIVE[:-50], "part of a zip"),
    ],
    ids=["html", "padded", "xml", "json", "empty", "cut"],
)
def test_what_is_not_the_data_is_never_kept(server, tmp_path, name, content, cause):
    server.files[f"/{name}"] = content
    with pytest.raises(FileNotFoundError, match=cause):
        fetch("set", f"{server.url}/{name}")
    assert list((tmp_path / "data/set").iterdir()) == []


def test_a_page_that_is_already_in_the_folder_is_named(server, tmp_path):
    (tmp_path / "data/set").mkdir(parents=True)
    (tmp_path / "data/set/rows.csv").write_bytes(PAGE)
    with pytest.raises(ValueError, match=r"rows\.csv is a web page.*Delete it"):
        fetch("set", f"{server.url}/rows.csv")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_error_keeps_its_cause(server, tmp_path):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key -out cert"
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    accept = server.get_request

    def accept_with_tls():
        connection, address = accept()
        return context.wrap_socket(connection, server_side=True), address

    server.get_request = accept_with_tls
    with pytest.raises(FileNotFoundError, match=r"certificate verify failed: self.signed"):
        fetch("set", f"https://127.0.0.1:{server.server_port}/rows.zip")


@pytest.mark.parametrize(
    ("archive", "cause"),
    [
        (layouts.tarred({"rows.csv": "1", "../../escaped": "1"}), "damaged or unsafe"),
        (layouts.tarred({"rows.csv": str(list(range(9999)))})[:5000], "damaged or unsafe"),
        (b"Please sign in", "damaged or unsafe"),
        (layouts.tarred({"other.csv": "1"}), "holds no rows.csv"),
    ],
    ids=["escaping", "truncated", "foreign", "incomplete"],
)
def test_a_bad_archive_unpacks_nothing(server, tmp_path, archive, cause):
    server.files["/rows.tgz"] = archive
    with pytest.raises(ValueError, match=cause):
        fetch_unpacked("set", f"{server.url}/rows.tgz", "rows.csv")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["data", "rows.tgz", "set"]


def test_files_that_the_user_unpacked_need_no_archive(server, tmp_path):
    (tmp_path / "data/set").mkdir(parents=True)
    (tmp_path / "data/set/rows.csv").write_text("1")
    assert fetch_unpacked("set", f"{server.url}/rows.tgz", "rows.csv").read_text() == "1"
    assert server.requests == 0
