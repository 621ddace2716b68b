"""No fenced block goes unchecked."""

from tests.docs import test_examples
from tests.docs.pages import BLOCKS, PAGES, find, prose
from tests.docs.unrun import UNRUN

HOW = """no test covers these blocks. For each, do one of these:
- run it: give a test in tests/docs/test_examples.py the decorator @shows(NAME=(PAGE, SOME OF ITS WORDS))
- make it `yaml`, or `sh` with only helm and kubectl, which tests/e2e/test_examples.py finds by itself
- if it cannot run here, list it with the reason in tests/docs/unrun.py"""


def is_for_a_cluster(block):
    programs = {words[0] for words in block.commands}
    return block.language == "yaml" or (programs and programs <= {"helm", "kubectl"})


def test_every_block_is_run_or_dry_run_or_listed():
    run = {find(*key) for test in vars(test_examples).values() for key in getattr(test, "shown", ())}
    listed = {find(*key) for key in UNRUN}
    assert not run & listed
    left = [str(block) for block in BLOCKS if block not in run | listed and not is_for_a_cluster(block)]
    assert not left, HOW


def test_no_fence_is_left_open():
    assert [page for page in PAGES if "```" in prose(page)] == []
