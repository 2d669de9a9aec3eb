"""Find a dataset's files, downloading and unpacking them when they are absent."""

import codecs
import os
import tarfile
import tempfile
import zipfile
from pathlib import Path

import platformdirs
import pooch

WILDS = "https://worksheets.codalab.org/rest/bundles/{}/contents/blob/"
RETRIES = 3


def data_folder(dataset: str) -> Path:
    """``$TORCHMC_DATA/<dataset>``, or the same under the user's cache folder."""
    root = os.environ.get("TORCHMC_DATA") or platformdirs.user_cache_dir("torchmc")
    return Path(root).expanduser() / dataset


def fetch(dataset: str, url: str) -> Path:
    """The path of the dataset's copy of the file at ``url``, which is downloaded if absent."""
    name = url.rpartition("/")[2] or f"{dataset}.tar.gz"  # a WILDS address names no file
    path = data_folder(dataset) / name
    if path.exists():
        if fault := _fault(path):
            raise ValueError(f"{path} is {fault}. Delete it to download it again.")
        return path
    # pooch downloads to a temporary name, so half a file never looks whole.
    source = pooch.Pooch(path.parent, "", {name: None}, {name: url}, retry_if_failed=RETRIES)
    try:
        source.fetch(name, downloader=_download)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{name} is missing and could not be downloaded ({error}). "
            f"Get it from {url} and save it as {path}, or set TORCHMC_DATA to the folder "
            f"that holds {dataset}/."
        ) from error
    return path


def _download(url: str, draft: str, source: pooch.Pooch) -> None:
    pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=60)(url, draft, source)
    if fault := _fault(Path(draft)):
        raise ValueError(f"what the server sent is {fault}")


def _fault(path: Path) -> str | None:
    """Why this cannot be a dataset's file. Servers send their refusals with status 200 too."""
    with path.open("rb") as file:
        start = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
    if not start:
        return "empty"
    if start.startswith((b"<", b"{")):
        return "a web page (HTML, XML or JSON), not the data"
    if start.startswith(b"PK\x03\x04") and not zipfile.is_zipfile(path):
        return "only part of a zip file"
    return None


def fetch_unpacked(dataset: str, url: str, member: str) -> Path:
    """The path of ``member`` of the tar archive at ``url``, which the user may have unpacked."""
    folder = data_folder(dataset)
    if (folder / member).exists():
        return folder / member
    unpacked = folder / "unpacked"
    if not unpacked.exists():
        archive = fetch(dataset, url)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".draft-") as drafts:
            draft = Path(drafts) / unpacked.name
            try:
                with tarfile.open(archive) as packed:
                    packed.extractall(draft, filter="data")
            except (tarfile.TarError, EOFError) as error:
                raise ValueError(
                    f"{archive} is damaged or unsafe ({error}). Delete it to download it again."
                ) from error
            if not (draft / member).exists():
                raise ValueError(f"{archive} holds no {member}. Delete it to download it again.")
            if not unpacked.exists():  # another rank may have finished first
                draft.rename(unpacked)
    return unpacked / member
