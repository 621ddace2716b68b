"""Why a pod that runs vLLM or SGLang would miss a cache, as far as its words show."""

import posixpath
from collections.abc import Iterator

from weightcache.engines import matching
from weightcache.engines.dialect import INTERCEPT_VARIABLE, MODEL
from weightcache.engines.options import Options
from weightcache.protocol.fingerprint import COMMIT, HUB_SCHEME, OCI_SCHEME, split_hub_name
from weightcache_operator.api import names
from weightcache_operator.api.core import Container, PodBody, PodSpec
from weightcache_operator.api.spec import Spec
from weightcache_operator.api.status import Resolved
from weightcache_operator.pods import invocations, serve
from weightcache_operator.pods.parts import mount_of


def objection(pod: PodBody, spec: Spec, resolved: Resolved | None) -> str | None:
    held = serve.engine_options(spec)
    if spec.nodes > 1 and pod["metadata"]["labels"].keys().isdisjoint({names.SET_LABEL, names.WORKER_LABEL}):
        return f"the cache spans {spec.nodes} nodes, so use a LeaderWorkerSet of that size"
    containers = pod["spec"]["containers"]
    found = [(at, each) for at in containers for each in invocations.shown(pod, at, held.dialect)]
    for container, each in found:
        problems = (
            *_other_model(each, pod["spec"], container, spec, resolved),
            *matching.misses(each, held, resolved.dtype if resolved else None),
        )
        if problems:
            return "; ".join(problems)
    is_intercepted = any(
        each["name"] == INTERCEPT_VARIABLE for at in containers for each in at.get("env", ())
    )
    is_unseen = is_intercepted or invocations.is_manual(pod)
    return None if found or is_unseen else f"no container runs {held.dialect.title}"


def _may_be(revision: str, held: str, commit: str | None) -> bool:
    """A name can be any commit, until a keeper has said which."""
    is_open = not commit and COMMIT.fullmatch(revision) and not COMMIT.fullmatch(held)
    return revision in (held, commit) or bool(is_open) or not matching.is_known(revision)


def _other_model(
    options: Options, pod: PodSpec, container: Container, spec: Spec, resolved: Resolved | None
) -> Iterator[str]:
    asked, revision = options.get(MODEL), options.get("--revision")
    if asked is None:
        if options.get("--config") is None and all(map(matching.is_known, options.words)):
            yield "give the model right after `serve`, or with --model"
    elif matching.is_known(asked):
        if spec.model.startswith(HUB_SCHEME):
            name, pinned = split_hub_name(spec.model)
            is_same, pinned = asked == name, pinned or "main"
            if revision and not _may_be(revision, pinned, resolved.revision if resolved else None):
                yield f"the engine asks for revision {revision} and the cache holds {pinned}"
        else:
            in_image = [f"{spec.model}/{serve.IN_IMAGE}"] * spec.model.startswith(OCI_SCHEME)
            held = map(posixpath.normpath, (spec.model, serve.locate(spec, spec.model), *in_image))
            path = posixpath.normpath(asked)
            is_same = not {path, _on_volume(pod, container, path)}.isdisjoint(held)
        if not is_same:
            yield f"the engine asks for the model {asked} and the cache holds {spec.model}"


def _on_volume(pod: PodSpec, container: Container, path: str) -> str | None:
    """As `pvc://CLAIM/PATH` or `oci://IMAGE/PATH`, normalised."""
    urls = {each.get("name"): serve.url_of(each) for each in pod.get("volumes", ())}
    if not ((mount := mount_of(container, path)) and (url := urls.get(mount.get("name")))):
        return None
    inside = f"{mount.get('subPath', '')}/{path.removeprefix(mount['mountPath'].rstrip('/'))}"
    return posixpath.normpath(f"{url}/{inside}")
