"""Reading Paddle's files. Those in `files` were written by `paddle.save`."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.paddleclas_recordings import arrays_of, read
from tests.support import assert_identical
from trainer.models.paddleclas.pdparams import is_plain_pickle, read_pdparams
from trainer.runtime.errors import UserError

FILES = Path(__file__).with_name("files")


def through_a_file(tmp_path, content, protocol=4):
    (path := tmp_path / "model.pdparams").write_bytes(pickle.dumps(content, protocol))
    return read_pdparams(path, "weights")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("fp32", torch.float32),
        ("fp32_protocol2", torch.float32),
        ("fp16", torch.float16),
        ("bf16", torch.bfloat16),
    ],
)
def test_paddles_own_files_give_the_tensors_that_were_saved(name, dtype):
    path, saved = FILES / f"tiny_{name}.pdparams", arrays_of(read(FILES / "tiny.json"))
    tensors = read_pdparams(path, "weights")
    assert is_plain_pickle(path)
    assert list(tensors) == list(saved)
    assert tensors["conv.weight"].dtype == dtype
    for key, tensor in tensors.items():
        limits = torch.finfo(tensor.dtype)
        torch.testing.assert_close(tensor.float(), torch.from_numpy(saved[key]), rtol=limits.eps, atol=0)


def test_sliced_nested_and_unusually_laid_out_arrays(tmp_path):
    whole = np.arange(12, dtype="float32").reshape(3, 4)
    content = {
        "big@@.0": whole.flatten()[:7],
        "big@@.1": whole.flatten()[7:],
        "UnpackBigParamInfor@@": {"big": {"OriginShape": (3, 4), "slices": ["big@@.0", "big@@.1"]}},
        "model": {"named": ("param_0", whole)},
        "fortran": np.asfortranarray(whole),
        "big_endian": whole.astype(">f4"),
        "epoch": 3,
    }
    tensors = through_a_file(tmp_path, content, protocol=2)
    expected = dict.fromkeys(("big", "model.named", "fortran", "big_endian"), torch.from_numpy(whole))
    assert_identical(tensors, expected)


@pytest.mark.parametrize("call", [os.mkdir, eval, np.load])
def test_a_file_that_calls_anything_is_refused_before_it_does(tmp_path, call):
    marker = str(tmp_path / "ran")

    class Hostile:
        def __reduce__(self):
            return call, (f"open({marker!r}, 'w')" if call is eval else marker,)

    with pytest.raises(UserError, match=f"asks to call .*{call.__name__}"):
        through_a_file(tmp_path, {"fc.weight": np.ones(2), "x": Hostile()})
    assert not Path(marker).exists()


def test_an_array_of_objects_is_refused(tmp_path):
    with pytest.raises(UserError, match="not of numbers"):
        through_a_file(tmp_path, {"fc.weight": np.array([None, 1])})


@pytest.mark.parametrize("name", ["tiny_fp32", "tiny_fp32_protocol2"])
def test_a_file_that_is_cut_anywhere_is_refused(tmp_path, name):
    whole, path = (FILES / f"{name}.pdparams").read_bytes(), tmp_path / "cut.pdparams"
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match="truncated or damaged"):
            read_pdparams(path, "weights")


def test_a_file_without_arrays_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no weights"):
        through_a_file(tmp_path, {"metric": 0.9, "epoch": 3})
