"""The page on troubleshooting has the reasons that the code has, and no others.

A reason can reach a condition by any route, so every CamelCase string in the packages counts as one, unless
its place or the list below shows that it is something else.
"""

import ast
import re

import pytest

from tests.docs.pages import code_in, prose, rows
from tools.sandbox import ROOT

PAGE = "docs/troubleshooting.md"
PACKAGES = ("loader/weightcache", "daemon/weightcache_daemon", "operator/weightcache_operator")
WORD = re.compile(r"[A-Z][a-z]+(?:[A-Z][a-z]*)*")
NOT_REASONS = {
    *(
        "Auto",
        "DevicePlugin",
        "Host",
        "Off",
        "Pod",
        "SameContainer",
        "Deployment",
        "LeaderWorkerSet",
        "StatefulSet",
    ),  # values in a spec
    *("Age", "Engines", "Model", "Size", "Status"),  # kubectl's columns
    *("DaemonSet", "Lease", "Namespace", "PersistentVolume", "Secret"),  # kinds that are named
    "Karpenter",
    *("AutoModel", "AutoModelForCausalLM"),
    *("ChunkedLocalAttentionManager", "FullAttentionManager", "SlidingWindowManager"),  # vLLM's classes
    *("ContainerCreating", "CrashLoopBackOff", "PodInitializing"),  # the kubelet's, and never passed on
    *("CredentialRetrievalError", "NoCredentialsError", "PartialCredentialsError"),  # the stores' own errors
    *("DefaultCredentialsError", "RefreshError"),
    *("Body", "ContentLength", "Key", "ResponseMetadata"),  # fields of their replies
    *("ExpiredToken", "ExpiredTokenException", "InvalidIdentityToken", "InvalidToken"),
    *("KiB", "Mi", "MiB", "GiB", "TiB"),
    *("True", "False", "Reconciles", "Degraded", "UpToDate", "WeightCache"),
}
# These take the name of a kind, a condition or the like.
LOOKUPS = {
    "Method",
    "ParamSpec",
    "TypeVar",
    "_get_all",
    "condition",
    "get",
    "holds",
    "hook",
    "list",
    "pages",
    "startswith",
}
PASSED_THROUGH = {"Evicted"}


def other_parts(node):
    """The children of this node in which a string is no reason that the code gives."""
    match node:
        case ast.Compare() | ast.MatchValue() | ast.Subscript(value=ast.Name("Literal")):
            return list(ast.iter_child_nodes(node))
        case ast.Assign(targets=[ast.Name("__all__")]):
            return [node.value]
        case ast.FunctionDef(returns=kind) | ast.AsyncFunctionDef(returns=kind) | ast.arg(annotation=kind):
            return [kind]
        case ast.Call(func=ast.Attribute(attr="get"), args=[ast.Constant("reason"), *_]):
            return []
        case ast.Call(func=ast.Name(name) | ast.Attribute(attr=name)) if name in LOOKUPS:
            return node.args
        case ast.Dict(keys, values):
            fields = [getattr(key, "value", None) for key in keys]
            is_field = [isinstance(each, str) and each != "reason" for each in fields]
            return [*keys, *(value for value, other in zip(values, is_field, strict=True) if other)]
    return []


def words_in(node):
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and WORD.fullmatch(node.value):
        yield node.value
    skipped = other_parts(node)
    for child in ast.iter_child_nodes(node):
        if child not in skipped:
            yield from words_in(child)


@pytest.fixture(scope="module")
def trees():
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    return {str(path.relative_to(ROOT)): ast.parse(path.read_text()) for path in paths}


@pytest.fixture(scope="module")
def words(trees):
    """With a file that has each."""
    return {word: path for path, tree in trees.items() for word in words_in(tree)}


@pytest.fixture(scope="module")
def documented():
    return {word for first, *_ in rows(prose(PAGE), "Reason") for word in code_in(first)}


def test_every_reason_has_a_row(words, documented):
    missing = {word: path for word, path in words.items() if word not in documented | NOT_REASONS}
    assert not missing, f"give each a row in {PAGE}, or if it is no reason add it to NOT_REASONS"


def test_every_row_is_of_a_reason_that_the_code_has(words, documented):
    assert documented - (words.keys() - NOT_REASONS) == set()


def test_the_rest_of_the_page_names_no_unknown_reason(trees):
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    known = {node.value for node in nodes if isinstance(node, ast.Constant)}
    known |= {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    assert set(filter(WORD.fullmatch, code_in(prose(PAGE)))) - known == PASSED_THROUGH


def test_the_exceptions_are_still_needed(words):
    assert NOT_REASONS - words.keys() == set()
