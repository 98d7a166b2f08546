import gzip
import struct

import numpy as np
import pytest

from fluxlet.data import read_idx
from tests.data.idx_files import CODES, idx_bytes

IMAGES = idx_bytes(np.arange(24, dtype=np.uint8).reshape(2, 3, 4))


def written(tmp_path, content, name="images-idx3-ubyte"):
    (tmp_path / name).write_bytes(content)
    return tmp_path / name


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("name", ["array", "array.gz"])
def test_every_dtype_reads_whatever_the_suffix_says(tmp_path, dtype, pack, name):
    array = np.arange(-3, 3).astype(dtype).reshape(3, 2)
    result = read_idx(str(written(tmp_path, pack(idx_bytes(array)), name)))
    np.testing.assert_array_equal(result, array, strict=True)
    assert result.flags.writeable


@pytest.mark.parametrize("content", [IMAGES, gzip.compress(IMAGES)], ids=["plain", "gzip"])
def test_a_file_cut_anywhere_is_refused_by_name(tmp_path, content):
    for length in range(len(content)):
        with pytest.raises(ValueError, match="images-idx3-ubyte is truncated"):
            read_idx(written(tmp_path, content[:length]))


def test_a_flipped_bit_in_a_gzipped_file_is_noticed(tmp_path):
    content = bytearray(gzip.compress(IMAGES, compresslevel=0))
    content[-12] ^= 1
    with pytest.raises(ValueError, match="images-idx3-ubyte is damaged"):
        read_idx(written(tmp_path, content))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html>", "not an IDX file"),
        (b"\0\0\x0a\x03" + IMAGES[4:], "not an IDX file"),
        (idx_bytes(np.zeros(5, np.uint8)), "mislabelled.*idx3-ubyte.*1-dimensional"),
        (idx_bytes(np.zeros((1, 1, 1), np.float32)), "mislabelled.*float32"),
        (IMAGES + b"\0", "mislabelled.*more than"),
        (IMAGES[:4] + b"\xff" * 12 + IMAGES[16:], "truncated.*has 24"),
    ],
)
def test_a_file_that_is_not_what_it_says_is_refused_by_name(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"images-idx3-ubyte is {cause}"):
        read_idx(written(tmp_path, content))


@pytest.mark.parametrize("mebibytes", [0, 16])
def test_a_small_gzipped_file_that_claims_gigabytes_is_refused_unread(tmp_path, mebibytes):
    header = gzip.compress(IMAGES[:4] + struct.pack(">3I", 4096, 1024, 1024))
    path = written(tmp_path, header + gzip.compress(bytes(1 << 20)) * mebibytes)
    with pytest.raises(ValueError, match=r"images-idx3-ubyte is implausible.*4,294,967,296"):
        read_idx(path)


def test_a_file_of_ordinary_size_may_shrink_by_any_factor(tmp_path):
    blank = np.zeros((4, 512, 512), np.uint8)
    assert read_idx(written(tmp_path, gzip.compress(idx_bytes(blank)))).shape == blank.shape
