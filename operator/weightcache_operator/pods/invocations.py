"""Finds where a container starts vLLM or SGLang: in its command and arguments, or in a shell script there."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

from weightcache.engines.base import ServerEngine
from weightcache.engines.dialect import Dialect
from weightcache.engines.options import Options, is_known
from weightcache.engines.registry import SERVERS
from weightcache_operator.api.core import Container, PodBody
from weightcache_operator.api.names import ENGINE_ANNOTATION, LAUNCH_ANNOTATION

MANUAL = "manual"
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_RUNS_A_SCRIPT = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_ONLY_MENTIONS = ("echo", "printf", "grep", "pgrep", "pkill")
_REFERENCE = re.compile(r"\$\$|\$\([^()]*\)")
_PLAIN = re.compile(r"[\w@%+=:,./-]+")
_VARIABLE = re.compile(r"\$(?:([\w@*]\w*)|\{([\w@*]\w*)(?::?-)?\})")
_TOKEN = re.compile(
    r"""
    (?P<blank>[ \t\r]+|\\\n|\#[^\n]*)
    |(?P<end>\d*[<>]+&?|[\n;&|()])
    |(?P<word>(?:\\[^\n]|'[^']*'|"(?:\\.|[^"\\])*+"|\$\([^()]*\)|[^\s;&|()<>'"\\])++)
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Invocation:
    # Up to the engine's first argument.
    program: Sequence[str]
    options: Options
    # Which word of the command and then the arguments starts it, or holds the script that does.
    word: int
    # Where in that script.
    offset: int | None
    # It is behind `weightcache launch` or `weightcache run` already.
    is_launched: bool


def words_of(container: Container) -> list[str]:
    return [str(word) for word in (*(container.get("command") or ()), *(container.get("args") or ()))]


def expanded(container: Container, words: Sequence[str]) -> list[str]:
    """As the kubelet will pass them, as far as the pod shows its variables."""
    literals = _literals(container)
    return [_REFERENCE.sub(lambda found: literals.get(found[0], found[0]), each) for each in words]


def find(container: Container, dialect: Dialect) -> list[Invocation]:
    words = words_of(container)

    def parse(arguments: Sequence[str]) -> Options:
        return Options.parse(dialect, expanded(container, arguments))

    if found := dialect.find(words):
        start, end = found
        return [Invocation(words[start:end], parse(words[end:]), start, None, _launches(words[:start]))]
    return [
        Invocation(command[start:end], parse(command[end:]), at, offset, _launches(command[:start]))
        for at in _scripts(words)
        for command, start, end, offset in _in_script(words[at], dialect)
    ]


def evaluated(container: Container, dialect: Dialect) -> list[Options]:
    """The arguments of each server that a script starts through `eval`, as KServe's does."""
    return [Options.parse(dialect, _less_unknown_flags(each)) for each in _evaluated(container, dialect)]


def hides_flags(container: Container, dialect: Dialect) -> bool:
    """Whether a word that is no flag's value gets text that neither `env` nor the script spells out."""
    words = words_of(container)
    values = {each["name"]: str(each["value"]) for each in container.get("env") or () if "value" in each}
    for at in islice(_scripts(words), 1):
        values |= dict.fromkeys("@*", " ".join(words[at + 2 :]))
        for token in _TOKEN.finditer(words[at]):
            if assigned := re.match(r"(\w+)\+?=", token[0]):  # any of them may be the one that runs
                values[assigned[1]] = values.get(assigned[1], "") + token[0]
    servers = [each.options for each in find(container, dialect)]
    servers += (Options.parse(dialect, each) for each in _evaluated(container, dialect))
    loose = " ".join(word for each in servers for option in each.given for word in option.values[1:])
    return not is_known(_substituted(re.sub(r"\$\((\w+)\)", r"${\1}", loose), values))


def _evaluated(container: Container, dialect: Dialect) -> Iterator[list[str]]:
    words = words_of(container)
    for at in islice(_scripts(words), 1):
        # A variable that the script names in any other way may be one that it sets.
        named = set(re.findall(r"\w+", _VARIABLE.sub(" ", words[at])))
        given = (each for each in container.get("env") or () if "value" in each and each["name"] not in named)
        values = {each["name"]: str(each["value"]) for each in given}
        values |= dict.fromkeys("@*", " ".join(words[at + 2 :]))
        for tokens in _commands(words[at]):
            if tokens and tokens[0][0] == "eval":
                text = _substituted(" ".join(_unquoted(token[0]) for token in tokens[1:]), values)
                for command, _, end, _ in _in_script(text, dialect):
                    yield expanded(container, command[end:])


def shown(pod: PodBody, container: Container, dialect: Dialect) -> list[Options]:
    """The arguments of each server that the container is seen to start."""
    found = [each.options for each in find(container, dialect)]
    return found or ([] if is_manual(pod) else evaluated(container, dialect))


def is_manual(pod: PodBody) -> bool:
    return pod["metadata"].get("annotations", {}).get(LAUNCH_ANNOTATION) == MANUAL


def gpu_share(pod: PodBody) -> float:
    """How much of a GPU its server fills, whatever else runs there. Other engines take what they use."""
    if not (engine := _server_of(pod)):
        return 0
    found = (each for at in pod["spec"]["containers"] for each in shown(pod, at, engine.dialect))
    try:
        return max(float(each.get(engine.dialect.gpu_share) or 1) for each in found)
    except ValueError:  # no command is to be seen, or no number
        return 1


def asks_for_room(pod: PodBody) -> bool:
    """Whether its one server does, before it touches a GPU."""
    if engine := _server_of(pod):
        match [each for at in pod["spec"]["containers"] for each in find(at, engine.dialect)]:
            case [server]:
                return server.is_launched and engine.can_borrow(server.options)
    return False


def _server_of(pod: PodBody) -> ServerEngine | None:
    return SERVERS.get(pod["metadata"]["annotations"].get(ENGINE_ANNOTATION, ""))


def put_before(container: Container, invocation: Invocation, prefix: Sequence[str]) -> None:
    """Later invocations in the same script move, so go from the last."""
    if invocation.offset is None:
        insert(container, invocation.word, prefix)
    else:
        words, at = _place(container, invocation.word)
        words[at] = f"{words[at][: invocation.offset]}{shlex.join(prefix)} {words[at][invocation.offset :]}"


def insert(container: Container, before: int, new: Sequence[str]) -> None:
    """`before` is a place in `words_of`."""
    words, at = _place(container, before)
    words[at:at] = new


def replace(container: Container, word: int, new: Sequence[str]) -> None:
    words, at = _place(container, word)
    words[at : at + 1] = new


def _place(container: Container, word: int) -> tuple[list[str], int]:
    command = container.get("command") or []
    return (command, word) if word < len(command) else (container["args"], word - len(command))


def _launches(before: Sequence[str]) -> bool:
    return any(
        os.path.basename(first) in ("weightcache", "weightcache_daemon") and second in ("launch", "run")
        for first, second in pairwise(before)
    )


def _scripts(words: Sequence[str]) -> Iterator[int]:
    shell = next((at for at, word in enumerate(words) if os.path.basename(word) in _SHELLS), len(words))
    flag = next(
        (at for at in range(shell + 1, len(words)) if _RUNS_A_SCRIPT.fullmatch(words[at])), len(words)
    )
    return iter(range(flag + 1, len(words)))


def _literals(container: Container) -> dict[str, str]:
    """What the kubelet will put for each `$(NAME)`, where that is one plain word."""
    values = {f"$({each.get('name')})": str(each.get("value") or "") for each in container.get("env") or ()}
    return {reference: value for reference, value in values.items() if _PLAIN.fullmatch(value)}


def _substituted(text: str, values: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda found: values.get(found[1] or found[2], found[0]), text)


def _less_unknown_flags(words: Sequence[str]) -> list[str]:
    """A variable that follows a flag is its value. One that follows a value holds more flags, or none."""
    kept: list[str] = []
    for word in words:
        awaits_value = not kept or (kept[-1].startswith("-") and "=" not in kept[-1])
        if awaits_value or not _VARIABLE.fullmatch(word):
            kept.append(word)
    return kept


def _in_script(script: str, dialect: Dialect) -> Iterator[tuple[list[str], int, int, int]]:
    """Each server's command, the span of its program among those words, and that program's offset."""
    for command in _commands(script):
        words = [_unquoted(token[0]) for token in command]
        if (found := dialect.find(words)) and not set(words[: found[0]]).intersection(_ONLY_MENTIONS):
            start, end = found
            yield words, start, end, command[start].start()


def _commands(script: str) -> Iterator[list[re.Match[str]]]:
    command: list[re.Match[str]] = []
    for token in _TOKEN.finditer(script):
        if token.lastgroup == "word":
            command.append(token)
        elif token.lastgroup == "end":
            yield command
            command = []
    yield command


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        return word
