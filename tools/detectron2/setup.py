"""Build a pure-Python wheel from conda-forge's detectron2 package. detectron2 has no release on PyPI."""

import hashlib
import io
import tarfile
import tempfile
import zipfile
from pathlib import Path
from urllib.request import urlopen

from setuptools import find_namespace_packages, setup

PACKAGE_NAME = "detectron2-0.6-cpu_py312hb2e3543_17"
PACKAGE_URL = f"https://conda.anaconda.org/conda-forge/linux-64/{PACKAGE_NAME}.conda"
PACKAGE_SHA256 = "dd36f23f76022c9167b60bd8660d040a84f27f6782fdfb24359fad468b661583"
TIMEOUT_SECONDS = 120


def download_package() -> bytes:
    """Return the content of `PACKAGE_URL`, verified against `PACKAGE_SHA256`."""
    with urlopen(PACKAGE_URL, timeout=TIMEOUT_SECONDS) as response:
        content = response.read()
    if (digest := hashlib.sha256(content).hexdigest()) != PACKAGE_SHA256:
        raise SystemExit(f"{PACKAGE_URL} has SHA-256 {digest}, expected {PACKAGE_SHA256}.")
    return content


def extract_package(content: bytes, output_directory: Path) -> Path:
    """Extract the conda package `content` into `output_directory`, and return its site-packages directory."""
    payload = zipfile.ZipFile(io.BytesIO(content)).read(f"pkg-{PACKAGE_NAME}.tar.zst")
    with tarfile.open(fileobj=io.BytesIO(payload)) as archive:
        archive.extractall(output_directory, filter="data")
    return output_directory / "lib" / "python3.12" / "site-packages"


with tempfile.TemporaryDirectory() as temporary_directory:
    source_directory = extract_package(download_package(), Path(temporary_directory))
    (source_directory / "detectron2" / "_C.py").write_text('"""Empty: this build has no compiled operators."""\n')
    setup(
        packages=find_namespace_packages(source_directory, include=["detectron2*"], exclude=["*__pycache__"]),
        package_dir={"": str(source_directory)},
        include_package_data=False,
    )
