import pooch
import pytest

from tests.lightning_modules import layouts


@pytest.fixture(autouse=True)
def no_publishers(monkeypatch):
    """Fail a test that would download from anywhere but its own server."""
    retrieve = pooch.retrieve

    def local_only(url, *args, **kwargs):
        assert url.startswith("http://127.0.0.1:"), f"a test asked for {url}"
        return retrieve(url, *args, **kwargs)

    monkeypatch.setattr(pooch, "retrieve", local_only)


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
