import json
import os

import pytest
import torch
import xxhash
from safetensors.torch import save_file

from tests.support.models import raw_bytes, run_digest
from weightcache import WeightCacheError
from weightcache.checkpoint.checkpoint import open_checkpoint
from weightcache.checkpoint.files import select
from weightcache.checkpoint.header import MAX_HEADER_BYTES, MAX_TENSORS


def read_checkpoint(path):
    return open_checkpoint(select(path))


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
        (b"/annex/objects/SHA256E-s1--ab.safetensors\n", "git-annex pointer"),
        (b"../../blobs/" + b"a" * 64, "link that was copied as text"),
        (raw({"a": entry(0, 0, shape=[0, 1 << 62, 1 << 62])}), "malformed header entry"),
        (raw({"\ud800": entry(0, 1)}, b"1"), "malformed header entry"),
        ((MAX_HEADER_BYTES + 1).to_bytes(8, "little"), "its header is over 100000000 bytes"),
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
        ({"one": "a"}, {"a": "../one.safetensors"}, "no file within its folder"),
        ({"one": "a"}, {"a": "/etc/passwd"}, "no file within its folder"),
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
        read_checkpoint(tmp_path).check_as_stored()


def test_shards_may_count_from_zero(tmp_path):
    save(tmp_path, **{"m-00-of-02": "a", "m-01-of-02": "b"})
    assert names(tmp_path) == ["a", "b"]


@pytest.mark.parametrize("every_file", [False, True])
@pytest.mark.parametrize("name", ["config.json", "other.json"])
def test_pickles_are_left_to_the_transformers_engine(tmp_path, name, every_file):
    (tmp_path / "pytorch_model.bin").touch()
    (tmp_path / name).write_text('{"model_type": "llama"}')
    with pytest.raises(WeightCacheError, match="only pickled weights"):
        open_checkpoint(select(tmp_path, every_file)).check_as_stored()


def test_a_patch_replaces_a_tensor_and_the_digest_covers_both(tmp_path):
    def patched(old):
        save_file({"a": torch.tensor([old]), "b": torch.zeros(1)}, tmp_path / "base.safetensors")
        return read_checkpoint(tmp_path)

    save(tmp_path, patch="a")
    index = {"weight_map": {"a": "patch.safetensors", "b": "base.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert {each.name: each.path.name for each in patched(1.0).tensors} == index["weight_map"]
    assert patched(1.0).digest() != patched(2.0).digest()


def test_a_file_replaced_during_the_build_is_noticed(tmp_path):
    save(tmp_path, model="a", other="a")
    checkpoint = read_checkpoint(tmp_path)
    checkpoint.check_unchanged()
    (tmp_path / "other.safetensors").replace(tmp_path / "model.safetensors")
    with pytest.raises(WeightCacheError, match="changed while it was read"):
        checkpoint.check_unchanged()


def test_too_many_tensors_are_refused_before_they_are_parsed(tmp_path):
    text = b'"data_offsets"' * (MAX_TENSORS + 1)  # not JSON, so parsing would give another error
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    with pytest.raises(WeightCacheError, match=r"model\.safetensors takes .* limit of 1000000 tensors"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "model.safetensors.index.json"])
def test_a_pipe_is_refused_and_not_waited_on(tmp_path, name):
    save(tmp_path, one="a")
    os.mkfifo(tmp_path / name)
    with pytest.raises(WeightCacheError, match=f"{name} is not a regular file"):
        read_checkpoint(tmp_path)


def test_a_link_to_nothing_is_named(tmp_path):
    (tmp_path / "model.safetensors").symlink_to("../../blobs/abc")
    with pytest.raises(WeightCacheError, match=r"links to \.\./\.\./blobs/abc, which is missing"):
        read_checkpoint(tmp_path)


def test_the_digest_is_as_documented(assorted_file, assorted):
    parts = [
        json.dumps([name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]).encode()
        + run_digest(raw_bytes(tensor))
        for name, tensor in sorted(assorted.items())
    ]
    assert read_checkpoint(assorted_file).digest() == xxhash.xxh3_128(b"".join(parts)).hexdigest()


@pytest.mark.parametrize(
    ("files", "same"),
    [
        ([{"a": [1, 2]}, {"b": [3, 4]}], True),
        ([{"a": [1, 2], "b": [3, 5]}], False),
        ([{"a": [3, 4], "b": [1, 2]}], False),
        ([{"a": [[1, 2]], "b": [3, 4]}], False),
        ([{"a": [1, 2], "c": [3, 4]}], False),
    ],
)
def test_the_digest_follows_the_tensors_and_not_the_files(tmp_path, files, same):
    def digest(name, contents):
        (tmp_path / name).mkdir()
        for index, content in enumerate(contents):
            tensors = {key: torch.tensor(values) for key, values in content.items()}
            save_file(tensors, tmp_path / name / f"{index}.safetensors", {"saved by": name})
        return read_checkpoint(tmp_path / name).digest()

    assert (digest("first", [{"a": [1, 2], "b": [3, 4]}]) == digest("second", files)) is same


def test_a_config_can_name_the_weights(tmp_path):
    save(tmp_path, model="usual", other="named")
    (tmp_path / "config.json").write_text('{"transformers_weights": "other.safetensors"}')
    assert names(tmp_path) == ["named"]
    (tmp_path / "config.json").write_text('{"transformers_weights": "adapter_model.bin"}')
    with pytest.raises(WeightCacheError, match="no safetensors file or index"):
        read_checkpoint(tmp_path)
