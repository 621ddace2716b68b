import pytest

from weightcache.protocol import messages as pb
from weightcache.protocol.fingerprint import Wanted, differences

CACHED = pb.Fingerprint(
    names=["org/model"],
    revisions=["main", "abc"],
    engine="transformers",
    engine_version="5.1",
    dtype="bfloat16",
)


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ({}, []),
        ({"model": "org/model", "revision": "main", "dtype": "bfloat16"}, []),
        ({"model": "hf://org/model@abc"}, []),
        ({"model": "hf://org/model@def"}, ["revision: wanted def, cached main = abc"]),
        ({"model": "org/model-tuned"}, ["model: wanted org/model-tuned, cached org/model"]),
        (
            {"engine_version": "5.2", "dtype": "float32"},
            ["engine version: wanted 5.2, cached 5.1", "dtype: wanted float32, cached bfloat16"],
        ),
    ],
)
def test_each_difference_is_named_with_both_values(asked, found):
    assert (
        differences(Wanted(**{"engine": "transformers", "engine_version": "5.1", **asked}), CACHED) == found
    )
