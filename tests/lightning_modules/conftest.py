from urllib.parse import urlsplit

import pooch
import pytest

from tests.lightning_modules import layouts


@pytest.fixture(autouse=True)
def no_publishers(monkeypatch):
    """Fail a test that would download from anywhere but its own server."""
    download = pooch.HTTPDownloader.__call__

    def local_only(self, url, *args):
        assert urlsplit(url).hostname == "127.0.0.1", f"a test asked for {url}"
        return download(self, url, *args)

    monkeypatch.setattr(pooch.HTTPDownloader, "__call__", local_only)


@pytest.fixture(scope="session")
def small_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    for dataset in layouts.DATASETS:
        (root / dataset.__name__).mkdir()
        for name, content in dataset().items():
            (root / dataset.__name__ / name).write_bytes(content)
    return root


@pytest.fixture
def small_data(small_root, tmp_path, monkeypatch):
    """Small stand-ins for every dataset, and a working folder with a user's own files."""
    monkeypatch.setenv("TORCHMC_DATA", str(small_root))
    monkeypatch.chdir(tmp_path)
    layouts.own_files(tmp_path)
    return tmp_path
