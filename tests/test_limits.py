"""Input that exceeds a limit is rejected by a process restricted to 1 GB of memory and 20 s of CPU time."""

import io
import os
import resource
import subprocess
import sys
import zipfile

import numpy as np
import pytest


def run_with_resource_limits(program, *args):
    def set_limits():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    env = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(
        [sys.executable, *program, *map(str, args)], preexec_fn=set_limits, env=env, capture_output=True, text=True
    )


def write_sparse_file(path, header):
    """Write a 3 GB sparse file at `path` that starts with `header`."""
    path.write_bytes(header)
    os.truncate(path, 3 * 2**30)


def make_npy_header(shape):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return header.getvalue()


def write_oversized_precomp(path):
    path.mkdir()
    (path / "test_ims.npy").write_bytes(make_npy_header((10**9, 36, 2048)))
    (path / "test_caps.txt").write_text("a dog\n")


def write_oversized_npz_directory(path):
    path.mkdir()
    with zipfile.ZipFile(path / "a.jpg.npz", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("x.npy", make_npy_header((36, 10**9)) + bytes(2**26))


CASES = {
    "nested.json": (lambda path: path.write_text('{"images": ' + "[" * 10**6), "nest"),
    "caption.csv": (lambda path: path.write_text("image,caption\na.jpg," + "dog " * 10**4), "20,000"),
    "line.csv": (lambda path: path.write_text("image,caption\na.jpg," + "dog " * 10**7), "1,000,000"),
    "columns.csv": (lambda path: path.write_text("image,caption" + ",x" * 10**5 + "\na.jpg,dog"), "1,000"),
    "huge.csv": (lambda path: write_sparse_file(path, b"image,caption\na.jpg,a dog\n"), "2,147,483,648 bytes"),
    "row.tsv": (lambda path: write_sparse_file(path, b"1\t640\t480\t36\tAAAA\t" + b"A" * 2**26), "row.tsv"),
    "precomp": (write_oversized_precomp, "test_ims.npy"),
    "npz": (write_oversized_npz_directory, "a.jpg.npz"),
}


@pytest.mark.parametrize("name", CASES)
def test_file_that_exceeds_a_limit_is_rejected(tmp_path, name):
    write, expected_message = CASES[name]
    write(path := tmp_path / name)
    command = (
        ["info", path] if name.endswith(("json", "csv")) else ["import", "features", path, "--out", tmp_path / "s"]
    )
    result = run_with_resource_limits(["-m", "itm"], *command)
    assert result.returncode == 1 and result.stderr.startswith("Error:"), result.stderr
    assert name in result.stderr and expected_message in result.stderr.replace(str(tmp_path), "")


def test_image_that_exceeds_the_pixel_limit_is_rejected(tmp_path):
    write_sparse_file(path := tmp_path / "a.pgm", b"P5 50000 50000 255 ")
    program = (
        "import sys, pathlib; from itm.extract.image_decoding import load_reduced_image; "
        "load_reduced_image(pathlib.Path(sys.argv[1]))"
    )
    assert "over 250,000,000 pixels" in run_with_resource_limits(["-c", program], path).stderr
