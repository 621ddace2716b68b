"""One rank's loads under the stand-in for an H100. Each function needs a process of its own."""

import os

from tests.vllm import stand_in_hopper

stand_in_hopper.install()

from vllm.config import replace, set_current_vllm_config  # noqa: E402
from vllm.model_executor.model_loader import get_model  # noqa: E402

from weightcache.engines.ranks import attaching  # noqa: E402
from weightcache.engines.ranks.builder_link import Build  # noqa: E402
from weightcache.engines.ranks.models import TARGET, record_of, weights_of  # noqa: E402
from weightcache.engines.replay import replaying, sharing  # noqa: E402
from weightcache.engines.replay.state import snapshot  # noqa: E402
from weightcache.engines.replay.steps import layers_of  # noqa: E402
from weightcache.engines.replay.tensors import bytes_of, has_data, is_large, is_uniform  # noqa: E402
from weightcache.engines.vllm import plugin  # noqa: E402
from weightcache.engines.vllm.load import VllmLoad  # noqa: E402
from weightcache.errors import CacheMissError  # noqa: E402
from weightcache.protocol.sockets import BUILDER_SOCKET_VARIABLE  # noqa: E402


def start(builder, folder, arguments):
    """As in either start of a builder."""
    os.environ[BUILDER_SOCKET_VARIABLE] = str(builder)
    plugin.register()
    with stand_in_hopper.loading(folder, [*arguments, "--load-format=weightcache"]) as config:
        for load in _loads(config):
            get_model(vllm_config=load.config, model_config=load.model_config, prefix=load.prefix)


def from_disk(folder, arguments):
    with stand_in_hopper.loading(folder, arguments) as config:
        return [_describe(load, load.from_disk()) for load in _loads(config)]


def attached(builder, folder, arguments):
    """Also gives the bytes of the parameters that lie outside the shard."""
    os.environ[BUILDER_SOCKET_VARIABLE] = str(builder)
    cache, found, private = Build(0)._attachment, [], 0
    with stand_in_hopper.loading(folder, arguments) as config:
        for load in _loads(config):
            role = load.draft_role if found else TARGET
            record = record_of(cache.manifest, role)
            assert load.request() == record.request
            model = replaying.replay(load, record, weights_of(cache, role))
            found.append(_describe(load, model))
            kept = (each for name, each in model.named_parameters() if name not in record.unloaded)
            private += sum(each.nbytes for each in kept if not cache.holds(each))
    return found, private, {name for role in cache.manifest.engine_data for name in _unloaded(cache, role)}


def shared(builder, folder, arguments):
    """As another release loads.

    Also gives the bytes of the large parameters outside the shard, and the share of them all that the load
    held at once.
    """
    os.environ[BUILDER_SOCKET_VARIABLE] = str(builder)
    cache = Build(0)._attachment
    with stand_in_hopper.loading(folder, arguments) as config:
        cached = list(filter(cache.holds, cache.tensors.values()))
        made = [(load, *sharing.load_sharing(load, cached)) for load in _loads(config)]
    large = [each for _, model, _ in made for each in model.parameters() if is_large(each)]
    own = sum(each.nbytes for each in large if not (cache.holds(each) or is_uniform(each)))
    held = max(passing for *_, passing in made) / sum(each.nbytes for each in large)
    return [_describe(load, model) for load, model, _ in made], own, held


def as_an_engine(builder, folder, arguments):
    """How its request differs from the cache's, and the layers that it then has."""
    os.environ[BUILDER_SOCKET_VARIABLE] = str(builder)
    cache = Build(0)._attachment
    with stand_in_hopper.loading(folder, arguments) as config:
        (load,), record = _loads(config), record_of(cache.manifest, TARGET)
        differences = attaching._differences(load, record, [])
        return differences, layers_of(attaching._replay(load, record, cache, TARGET))


def after_a_miss(builder, folder, arguments):
    """Why an engine with other kernels misses, and what it then loads from disk."""
    os.environ.update({BUILDER_SOCKET_VARIABLE: str(builder), "VLLM_DISABLED_KERNELS": "MacheteLinearKernel"})
    cache = Build(0)._attachment
    with stand_in_hopper.loading(folder, arguments) as config:
        (load,) = _loads(config)
        try:
            attaching._replay(load, record_of(cache.manifest, TARGET), cache, TARGET)
        except CacheMissError as error:
            return str(error), str(_describe(load, load.from_disk()))


def _unloaded(cache, key):
    record = record_of(cache.manifest, key.rpartition("::")[0])
    return record.unloaded


def _loads(config):
    yield VllmLoad(config, config.model_config)
    if speculation := config.speculative_config:
        draft, prefix = speculation.draft_model_config, ""
        if speculation.method == "draft_model":
            config, prefix = replace(config, model_config=draft, quant_config=None), "draft_model"
        with set_current_vllm_config(config):
            yield VllmLoad(config, draft, prefix)


def _describe(load, model):
    """All that the model holds, with every tensor's bytes."""
    graph = load.conventions.graph(model)
    tensors = {path: at.value for path, at in graph.slots().items() if has_data(at.value)}
    contents = {path: hash(bytes_of(each).numpy().tobytes()) for path, each in tensors.items()}
    return {path: (value.kind, value.text, contents.get(path)) for path, value in snapshot(graph).items()}
