import json

import pytest
import torch
from safetensors.torch import save_file

from weightcache import WeightCacheError
from weightcache_daemon.sources.checkpoint import read_checkpoint


def raw(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(begin, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [end - begin] if shape is None else shape, "data_offsets": [begin, end]}


def names(folder):
    return sorted(tensor.name for tensor in read_checkpoint(folder).tensors)


def save(folder, **files):
    for stem, name in files.items():
        save_file({name: torch.zeros(2)}, folder / f"{stem}.safetensors")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "truncated within its header"),
        (raw({"a": entry(0, 4)})[:20], "truncated within its header"),
        (raw({"a": entry(0, 4)}, b"123"), "is truncated: it has"),
        (raw({"a": entry(0, 4)}, b"12345"), "bytes after its last tensor"),
        (raw({"a": entry(0, 4), "b": entry(2, 6)}, b"123456"), "'b' overlaps"),
        (raw({"a": entry(1, 4)}, b"1234"), "'a' follows a gap"),
        (raw({"a": entry(0, 4, "F32", [2])}, b"1234"), "4 bytes where its shape needs 8"),
        (raw({"a": entry(0, 3, "F6_E2M3", [4])}, b"123"), "torch has no type"),
        (raw({"a": entry(0, 4, shape=[-4])}, b"1234"), "malformed header entry"),
        (raw({"a": entry(0, 4, shape=[4.0])}, b"1234"), "malformed header entry"),
        (raw({"a": None}), "malformed header entry"),
        (raw([]), "not a JSON object"),
        (raw({}), "holds no tensors"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "not a safetensors file"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(WeightCacheError, match=message) as raised:
        read_checkpoint(tmp_path)
    assert raised.value.reason == "InvalidModel"
    assert str(tmp_path) in str(raised.value)


def test_offsets_count_from_the_start_of_the_file(tmp_path):
    content = raw({"b": entry(1, 3), "a": entry(0, 1), "__metadata__": {"k": "v"}}, b"xyz")
    (tmp_path / "odd.safetensors").write_bytes(content)
    found = {each.name: content[each.offset :][: each.size] for each in read_checkpoint(tmp_path).tensors}
    assert found == {"a": b"x", "b": b"yz"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_picks_its_files_and_ignores_strays(tmp_path, encoding):
    save(tmp_path, one="a", two="b", consolidated="a")
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index), encoding=encoding)
    assert names(tmp_path) == ["a", "b"]


def test_the_single_file_wins_as_it_does_in_transformers(tmp_path):
    save(tmp_path, model="single", one="sharded")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"sharded": "one.safetensors"}}')
    assert names(tmp_path) == ["single"]


@pytest.mark.parametrize(
    ("files", "index", "message"),
    [
        ({"one": "a"}, {"a": "one.safetensors", "b": "two.safetensors"}, "two.safetensors is missing"),
        ({"one": "a"}, {"a": "one.safetensors", "b": "one.safetensors"}, "lacks 'b'"),
        ({"one": "a"}, [], "no weight_map"),
        ({"m-01-of-03": "a", "m-02-of-03": "b"}, None, "m-03-of-03.safetensors is missing"),
        ({"m-02-of-02": "a"}, None, "m-01-of-02.safetensors is missing"),
        ({"one": "a", "two": "a"}, None, "both hold 'a'"),
        ({}, None, "no .safetensors file"),
    ],
)
def test_an_incomplete_or_ambiguous_folder_is_refused(tmp_path, files, index, message):
    save(tmp_path, **files)
    if index is not None:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    with pytest.raises(WeightCacheError, match=message):
        read_checkpoint(tmp_path)


def test_shards_may_count_from_zero(tmp_path):
    save(tmp_path, **{"m-00-of-02": "a", "m-01-of-02": "b"})
    assert names(tmp_path) == ["a", "b"]


def test_pickles_are_never_opened(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(WeightCacheError, match="only pickled weights"):
        read_checkpoint(tmp_path)


def test_a_file_replaced_during_the_build_is_noticed(tmp_path):
    save(tmp_path, model="a", other="a")
    checkpoint = read_checkpoint(tmp_path)
    checkpoint.check_unchanged()
    (tmp_path / "other.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(WeightCacheError, match="changed while it was read"):
        checkpoint.check_unchanged()
