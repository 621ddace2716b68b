"""The objects under one URL of a store, and their checksums."""

import base64
import posixpath
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from hashlib import md5
from typing import Any, NamedTuple

from weightcache.checkpoint.files import is_within
from weightcache.errors import InvalidModelError, SettingsError
from weightcache.tuning.caches import key_of
from weightcache_daemon.builder.sources.stores.clients import CONNECTIONS, client_for

_MD5_TAG = re.compile(r'"?(?P<digest>[0-9a-f]{32})(-(?P<parts>\d+))?"?')
_CRC32C = re.compile(r"crc32c=([\w+/=]+)")


class Object(NamedTuple):
    key: str
    size: int
    etag: str

    @property
    def version(self) -> str:
        return key_of(self)


class Checksum(NamedTuple):
    digest: bytes
    hasher: Callable[[], Any]
    # Of an upload in parts, whose digest is that of the parts' digests.
    part_sizes: tuple[int, ...] = ()


class Bucket:
    def __init__(self, url: str) -> None:
        self._scheme, _, rest = url.partition("://")
        self._name, _, self._path = rest.rstrip("/").partition("/")
        if not (self._name and is_within(self._path)):
            raise SettingsError(f"{url} must be {self._scheme}://BUCKET/PATH, with no .. in the path")
        self._client = client_for(url)
        self.place = [self._client.meta.endpoint_url, self._name, self._path]
        self.is_one_file = self._path.endswith(".safetensors")

    def url_of(self, found: Object) -> str:
        return f"{self._scheme}://{self._name}/{found.key}"

    def objects(self) -> dict[str, Object]:
        """By their paths within the URL's folder."""
        if self.is_one_file:
            head = self._client.head_object(Bucket=self._name, Key=self._path)
            return {posixpath.basename(self._path): Object(self._path, head["ContentLength"], head["ETag"])}
        prefix, found = self._path and f"{self._path}/", {}
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=prefix):
            for entry in page.get("Contents", ()):
                each = Object(entry["Key"], entry["Size"], entry["ETag"])
                if not (each.key.startswith(prefix) and is_within(name := each.key.removeprefix(prefix))):
                    raise InvalidModelError(
                        f"the key of {self.url_of(each)!r} leaves the model's folder; delete that object"
                    )
                found[name] = each
        return found

    def open(self, found: Object, offset: int, size: int) -> Any:
        """The store refuses if the object has been replaced, so no file mixes two versions."""
        span = f"bytes={offset}-{offset + size - 1}"
        return self._client.get_object(**self._pinned(found), Range=span)["Body"]

    def checksum(self, found: Object) -> Checksum | None:
        head = self._client.head_object(**self._pinned(found))
        if crc := _CRC32C.search(head["ResponseMetadata"]["HTTPHeaders"].get("x-goog-hash", "")):
            import google_crc32c

            return Checksum(base64.b64decode(crc[1]), google_crc32c.Checksum)
        # With a KMS key, the tag only looks like an MD5.
        if not (tag := _MD5_TAG.fullmatch(found.etag)) or "kms" in head.get("ServerSideEncryption", ""):
            return None
        sizes = self._part_sizes(found, int(tag["parts"])) if tag["parts"] else ()
        if sizes and sum(sizes) != found.size:  # this store does not tell its parts apart
            return None
        return Checksum(bytes.fromhex(tag["digest"]), lambda: md5(usedforsecurity=False), sizes)

    def _part_sizes(self, found: Object, count: int) -> tuple[int, ...]:
        from botocore.exceptions import ClientError

        def size_of(number: int) -> int:
            try:
                return int(
                    self._client.head_object(**self._pinned(found), PartNumber=number)["ContentLength"]
                )
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] in (400, 416, 501):
                    return 0
                raise

        # Nearly every uploader makes all parts but the last alike, which saves thousands of requests.
        usual = (*[size_of(1)] * (count - 1), size_of(count))
        if sum(usual) == found.size:
            return usual
        with ThreadPoolExecutor(CONNECTIONS) as pool:
            return tuple(pool.map(size_of, range(1, count + 1)))

    def _pinned(self, found: Object) -> dict[str, str]:
        return {"Bucket": self._name, "Key": found.key, "IfMatch": found.etag}
