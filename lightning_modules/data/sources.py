"""Find a dataset's files, downloading and unpacking them when they are absent."""

import os
import tarfile
import tempfile
from pathlib import Path

import platformdirs
import pooch

WILDS = "https://worksheets.codalab.org/rest/bundles/{}/contents/blob/"


def data_folder(dataset: str) -> Path:
    """``$TORCHMC_DATA/<dataset>``, or the same under the user's cache folder."""
    root = os.environ.get("TORCHMC_DATA") or platformdirs.user_cache_dir("torchmc")
    return Path(root).expanduser() / dataset


def fetch(dataset: str, url: str) -> Path:
    """The path of the dataset's copy of the file at ``url``, which is downloaded if absent."""
    name = url.rpartition("/")[2] or f"{dataset}.tar.gz"  # a WILDS address names no file
    path = data_folder(dataset) / name
    if not path.exists():
        try:
            # pooch downloads to a temporary name, so half a file never looks whole.
            pooch.retrieve(url, None, fname=name, path=path.parent, progressbar=True)
        except OSError as error:
            raise FileNotFoundError(
                f"{name} is missing and could not be downloaded ({type(error).__name__}). "
                f"Get it from {url} and save it as {path}, or set TORCHMC_DATA to the folder "
                f"that holds {dataset}/."
            ) from error
    return path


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
