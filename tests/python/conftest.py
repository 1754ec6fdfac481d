import pytest

from support import BUILD, run


@pytest.fixture(autouse=True, scope="session")
def private_kernel_cache(tmp_path_factory):
    """Each run links its libraries afresh, from the objects that the build and all runs share."""
    folder = tmp_path_factory.mktemp("kernels")
    (BUILD / "cache" / "objects").mkdir(parents=True, exist_ok=True)
    (folder / "objects").symlink_to(BUILD / "cache" / "objects")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTNC_CACHE_DIR", str(folder))
        yield


@pytest.fixture(scope="session")
def download():
    """Returns the folder of a pretrained model, or skips the test if the hub is out of reach."""
    from huggingface_hub import snapshot_download  # noqa: PLC0415

    def fetch(name, only=None):
        usual = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.*", "merges.txt"]
        try:
            return snapshot_download(name, allow_patterns=only or usual)
        except OSError as failure:
            pytest.skip(f"{name} could not be downloaded: {failure}")

    return fetch


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    """An install that has been moved."""
    folder = tmp_path_factory.mktemp("install")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved here")
