"""A model in an image reaches the daemon and the engine as one volume."""

import pytest

from tests.support.snapshots import cache, daemon_spec, settings_of
from tests.unit.test_launch import admit, owner, pod_with
from weightcache.errors import ModelNotFoundError
from weightcache_daemon.builder.sources.locate import locate
from weightcache_daemon.settings import Settings
from weightcache_operator.pods.parts import mount_of

IMAGE = "registry.example:5000/team/llama@sha256:" + "a" * 64
URL, SECRETS = f"oci://{IMAGE}", [{"name": "login"}]


def test_the_engine_finds_the_image_where_the_daemon_does():
    spec = dict(model=URL, podTemplate={"imagePullSecrets": SECRETS})
    daemon, engine = daemon_spec(cache(**spec)), pod_with(args=[URL])
    admit(engine, owner(**spec))
    (settings,) = settings_of(daemon["containers"][0])
    assert (settings.name, settings.model) == (URL, "/mnt/weightcache-model/models")
    for pod in daemon, engine["spec"]:
        mount = mount_of(pod["containers"][0], settings.model)
        assert {"name": mount["name"], "image": {"reference": IMAGE}} in pod["volumes"]
        assert pod["imagePullSecrets"] == SECRETS


@pytest.mark.parametrize(
    ("path", "reason"), [("models", "ModelNotFound"), ("unmounted/models", "NoImageVolumes")]
)
def test_an_image_with_no_model_is_told_from_one_that_is_not_mounted(tmp_path, path, reason):
    with pytest.raises(ModelNotFoundError, match=URL) as raised:
        locate(Settings(str(tmp_path / path), name=URL), False, tmp_path, print)
    assert raised.value.reason == reason
