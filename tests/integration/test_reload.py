"""A checkpoint that changes under a running keeper is never answered with the old weights."""

import mmap
import os
import shutil
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from safetensors.torch import save_file

import weightcache
from tests.support.hub import stand_in_hub
from tests.support.models import save_constant, save_sparse
from tests.support.pauses import Pause, python_path
from tests.support.processes import assert_one_line_failure, eventually, with_tmpfs
from tests.support.residency import stand_in_gpu
from tests.support.transports import every_transport

MAPS_LATE = """
import os, time
from weightcache.client import attachment

def map_late(*given, usual=attachment.map_shard):
    while not os.path.exists({go!r}):
        time.sleep(0.02)
    return usual(*given)

attachment.map_shard = map_late
"""


def value(keeper, **options):
    return weightcache.attach(keeper.folder, **options).tensors["weight"][0].item()


def generations(keeper):
    return [shard.key.generation for shard in keeper.status().shards]


def by_rename(file):
    save_constant(file.with_name("new.tmp"), 2).replace(file)


def by_overwriting_with_the_times_put_back(file):
    before, content = file.stat(), save_constant(file.with_name("new.tmp"), 2).read_bytes()
    with file.open("r+b") as same_inode:
        same_inode.write(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def by_a_link_to_another_folder(file):
    other = save_constant(file.parent.with_name("v2") / file.name, 2).parent
    shutil.rmtree(file.parent)
    file.parent.symlink_to(other)


def by_files_of_other_names(file):
    file.unlink()
    save_constant(file.with_name("model-00001-of-00001.safetensors"), 2)


@pytest.mark.parametrize(
    "replace",
    [by_overwriting_with_the_times_put_back, by_a_link_to_another_folder, by_files_of_other_names],
)
def test_the_next_engine_gets_the_new_weights(serve, file, replace):
    keeper = serve(file.parent).ready()
    assert value(keeper) == 1
    replace(file)
    assert value(keeper) == 2


@every_transport
def test_old_engines_finish_on_the_old_copy_which_then_goes(serve, file, transport):
    keeper = serve(file.parent, transport=transport).ready()
    old = weightcache.attach(keeper.folder).tensors["weight"]
    by_rename(file)
    assert keeper.command("reload").stdout == "model rank 0: reloaded\n"
    assert (value(keeper), old[0].item()) == (2, 1)
    assert sorted(shard.retired for shard in keeper.status().shards) == [False, True]
    del old
    eventually(lambda: len(generations(keeper)) == 1 and keeper.segments() + len(keeper.children()) == 1)
    assert keeper.status().ready


def test_many_engines_cause_one_load(serve, file):
    keeper = serve(file.parent).ready()
    assert value(keeper) == 1
    by_rename(file)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(value, [keeper] * 8)) == [2] * 8
    assert keeper.stop().stdout.count("Loading ") == 2


def test_new_files_with_the_same_bytes_keep_the_copy(serve, file):
    keeper = serve(file.parent).ready()
    before = generations(keeper)
    save_constant(file.with_name("new.tmp"), 1).replace(file)
    assert (value(keeper), generations(keeper)) == (1, before)
    assert keeper.command("reload").stdout == "model rank 0: unchanged\n"
    assert keeper.stop().stdout.count("Loading ") == 1


def test_stray_files_and_deleted_weights_cost_nothing(serve, file):
    keeper = serve(file.parent).ready()
    file.unlink()
    for name in ("train.py", "training_args.bin", "tokenizer_config.json"):
        file.with_name(name).write_text("stray")
    assert value(keeper) == 1
    assert keeper.command("reload").returncode == 1
    assert (keeper.status().ready, value(keeper)) == (True, 1)


def test_a_deletion_that_uncovers_other_weights_is_a_change(serve, file):
    save_constant(file.with_name("model-00001-of-00001.safetensors"), 2)
    keeper = serve(file.parent).ready()
    assert value(keeper) == 1
    file.unlink()
    assert value(keeper) == 2


@pytest.mark.parametrize("linked", ["model", "model/model.safetensors"])
def test_a_link_to_a_version_that_is_missing_is_no_hit_and_one_to_deleted_files_is(serve, tmp_path, linked):
    save_constant(tmp_path / "v1/model/model.safetensors", 1)
    (link := tmp_path / "current" / linked).parent.mkdir(parents=True)
    link.symlink_to(tmp_path / "v1" / linked)
    keeper = serve(tmp_path / "current/model").ready()
    shutil.rmtree(tmp_path / "v1")
    assert value(keeper) == 1
    link.unlink()
    assert value(keeper) == 1
    link.symlink_to(tmp_path / "v2" / linked)
    with pytest.raises(weightcache.UnavailableError, match="cannot reload"):
        value(keeper)
    save_constant(tmp_path / "v2/model/model.safetensors", 2)
    assert value(keeper) == 2


def test_each_edit_through_one_mapping_of_the_file_is_seen(serve, file):
    keeper = serve(file).ready()
    with file.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as memory:
        for number in (2, 3):
            memory[-16:] = struct.pack("<4f", *[number] * 4)
            assert value(keeper) == number


@pytest.mark.parametrize("is_copy", [False, True])
def test_an_edit_on_tmpfs_that_changes_no_time_is_a_miss(serve, file, is_copy):
    with TemporaryDirectory(dir="/dev/shm") as folder:
        own = save_constant(Path(folder, file.name), 1)
        keeper, wanted = serve(file if is_copy else own).ready(), weightcache.Wanted(model=str(own))
        assert value(keeper, wanted=wanted) == 1
        with own.open("r+b") as opened, mmap.mmap(opened.fileno(), 0) as memory:
            assert memory[-16:] == struct.pack("<4f", *[1] * 4)  # after a read, a write causes no fault
            memory[-16:] = struct.pack("<4f", *[2] * 4)
        with pytest.raises(weightcache.CacheMissError, match="digest: wanted"):
            value(keeper, wanted=wanted)
        if not is_copy:
            assert keeper.command("reload").stdout == "model rank 0: reloaded\n"
            assert value(keeper, wanted=wanted) == 2


def test_no_engine_gets_the_shards_of_two_models(serve, tmp_path):
    def write(name, number):
        save_file({name: torch.full([4], number)}, tmp_path / f"model-0000{name}-of-00002.safetensors")

    write("1", 1), write("2", 1)
    keeper = serve(tmp_path).ready()
    write("1", 2)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(weightcache.attach, keeper.folder)
        next(line for line in keeper.process.stdout if "has changed" in line)
        assert "only some shards of model have been replaced" in keeper.process.stdout.readline()
        write("2", 2)
        assert [each[0].item() for each in waiter.result().tensors.values()] == [2, 2]


def test_a_mended_checkpoint_makes_the_keeper_ready_by_itself(serve, file, tmp_path):
    sooner = "from weightcache_daemon.keeper import cache; cache._RETRY_SECONDS = 1"
    (tmp_path / "sitecustomize.py").write_text(sooner)
    keeper = serve(file.parent, env={"PYTHONPATH": python_path(tmp_path)}).ready()
    file.write_bytes(b"")
    assert (keeper.command("reload").returncode, keeper.status().ready) == (1, False)
    save_constant(file, 2)
    assert value(keeper.ready()) == 2


def test_a_hub_cache_folder_follows_its_main(serve, tmp_path):
    (tmp_path / "refs").mkdir()
    for number in (2, 1):
        save_constant(tmp_path / f"snapshots/{number}/model.safetensors", number)
    (tmp_path / "refs/main").write_text("1")
    keeper = serve(tmp_path).ready()
    assert value(keeper) == 1
    (tmp_path / "refs/main").write_text("2")
    assert value(keeper) == 2


class TestNameOfBothAFolderAndAHubModel:
    @pytest.fixture(autouse=True)
    def hub(self, tmp_path):
        with stand_in_hub(tmp_path) as offer:
            save_constant(offer.folder / "model.safetensors", 2)
            yield

    @pytest.mark.parametrize("is_handed_back", [False, True])
    def test_a_folder_stays_a_folder(self, serve, tmp_path, is_handed_back):
        save_constant(tmp_path / "team/model/model.safetensors", 1)
        keeper = serve("team/model", cwd=tmp_path).ready()
        held = weightcache.attach(keeper.folder)
        (tmp_path / "team").rename(tmp_path / "moved")
        if is_handed_back:
            keeper.stop(signal.SIGKILL)
            keeper = serve("team/model", cwd=tmp_path).ready()
        for command in ("verify", "reload"):
            assert_one_line_failure(keeper.command(command), "ModelNotFound", f"{tmp_path}/team/model")
        assert (value(keeper), generations(keeper)) == (1, [held.manifest.key.generation])

    def test_a_hub_model_stays_one(self, serve, tmp_path):
        keeper = serve("team/model", cwd=tmp_path).ready()
        before = generations(keeper)
        save_constant(tmp_path / "team/model/model.safetensors", 1)
        assert [keeper.command(command).returncode for command in ("verify", "reload")] == [0, 0]
        assert (value(keeper), generations(keeper)) == (2, before)


def test_a_reload_onto_a_full_disk_says_so_and_keeps_the_copy(serve, tmp_path, as_root):
    (disk := tmp_path / "disk").mkdir()
    with stand_in_hub(tmp_path) as offer:
        file = save_constant(offer.folder / "model.safetensors", 1)
        keeper = serve(
            "team/model", env={"HF_HUB_CACHE": str(disk)}, prefix=with_tmpfs(disk, "size=1m")
        ).ready()
        before = generations(keeper)
        save_file({"weight": torch.zeros(1 << 20)}, file)
        offer.commit = "b" * 40
        assert_one_line_failure(keeper.command("reload"), "DownloadFailed", "No space left on device")
        assert (value(keeper), generations(keeper)) == (1, before)
    stopped = keeper.stop()
    assert "Traceback" not in stopped.stdout + stopped.stderr


def test_a_changed_config_is_a_change(serve, file):
    file.with_name("config.json").write_text('{"rope_theta": 1}')
    keeper = serve(file.parent).ready()
    file.with_name("config.json").write_text('{"rope_theta": 2}')
    assert weightcache.attach(keeper.folder).traits.config == {"rope_theta": 2}


def test_a_replacement_that_is_broken_huge_or_pickled_is_refused_and_costs_neither_keeper_nor_copy(
    serve, file
):
    keeper = serve(file.parent).ready()
    before, whole = generations(keeper), file.read_bytes()
    file.write_bytes(whole[:-1])
    with pytest.raises(
        weightcache.UnavailableError, match=r"cannot reload: .*model\.safetensors is truncated"
    ):
        value(keeper)
    assert (keeper.status().stage, keeper.status().conditions[-1].reason) == ("Stale", "InvalidModel")
    assert_one_line_failure(keeper.command("reload"), "InvalidModel", "is truncated")
    assert keeper.command("status").stdout.count("truncated") == 1

    save_sparse(file, {"weight": [1 << 40]})
    with pytest.raises(weightcache.UnavailableError, match=r"needs 2\.0TiB on cpu"):
        value(keeper)
    pickle = file.rename(file.with_name("pytorch_model.bin"))
    with pytest.raises(weightcache.UnavailableError, match="only pickled weights"):
        value(keeper)

    pickle.unlink()
    file.write_bytes(whole)
    assert (value(keeper), generations(keeper), keeper.status().ready) == (1, before, True)


def test_a_change_during_the_fill_fails_the_load(serve, file, tmp_path):
    pause = Pause(tmp_path / "pause", "builder/fill.py", "fill")
    keeper = serve(file.parent, env=pause.env)
    pause.reached()
    by_overwriting_with_the_times_put_back(file)
    pause.resume()
    assert_one_line_failure(keeper.finished(), "InvalidModel", f"{file} changed while it was read")


def test_an_engine_that_joins_a_load_which_is_already_out_of_date_waits_for_the_next(serve, file, tmp_path):
    pause = Pause(tmp_path / "pause", "builder/build.py", "fill", event="return")
    keeper = serve(file.parent, env=pause.env)
    pause.reached()
    by_rename(file)
    with ThreadPoolExecutor() as pool:
        attaching = pool.submit(value, keeper)
        pause.resume()
        assert attaching.result() == 2


@stand_in_gpu
def test_an_engine_that_is_still_mapping_outdated_weights_costs_no_reload_its_room(gpu):
    keeper, slow, fast = gpu.serve(dict(model=8), "--gpu-memory=12MiB").ready(), gpu.engine(), gpu.engine()
    go, values = gpu.folder / "go", "weightcache.attach().tensors['weight'].unique().tolist()"
    slow.run(MAPS_LATE.format(go=str(go)))
    gpu.save("model", 8, 2)
    slow.begin(values)
    eventually(lambda: keeper.status().leases)
    fast.begin(values)
    eventually(lambda: keeper.status().stage != "Ready")
    time.sleep(5)  # in which a builder that did not wait would find no room
    go.touch()
    assert slow.result() == fast.result() == [2]
