"""Says why a download from a store has failed, and what to do."""

import errno

from weightcache.errors import ModelNotFoundError, SettingsError, WeightCacheError, summary
from weightcache.protocol.fingerprint import GCS_SCHEME
from weightcache.protocol.sockets import DOWNLOAD_DIR_VARIABLE

# By name, since the packages that define them may not be installed.
_KEY_ERRORS = {
    *("CredentialRetrievalError", "NoCredentialsError", "PartialCredentialsError"),
    *("DefaultCredentialsError", "RefreshError"),
}
# These come with status 400.
_KEY_CODES = {"ExpiredToken", "ExpiredTokenException", "InvalidIdentityToken", "InvalidToken"}


def explain(url: str, error: Exception) -> WeightCacheError:
    if isinstance(error, ImportError):
        return SettingsError(f"{url} needs the package {error.name}; install weightcache[daemon]")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return WeightCacheError(
            f"the disk has no room for {url} ({error.strerror}); free some, or choose a larger one with "
            f"{DOWNLOAD_DIR_VARIABLE}, or hub.downloadClaim in a WeightCache",
            reason="DiskFull",
        )
    reply = reply if isinstance(reply := getattr(error, "response", None), dict) else {}
    status, code = reply.get("ResponseMetadata", {}).get("HTTPStatusCode"), reply.get("Error", {}).get("Code")
    if status in (401, 403) or code in _KEY_CODES or type(error).__name__ in _KEY_ERRORS:
        is_gcs = url.startswith(GCS_SCHEME)
        keys = "GOOGLE_APPLICATION_CREDENTIALS" if is_gcs else "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        return WeightCacheError(
            f"no key was accepted for {url} ({code or summary(error)}); give one that may list and read it: "
            f"in {keys}, or in a WeightCache by hub.storeSecret or podTemplate.serviceAccountName",
            reason="KeyRefused",
        )
    if status == 404:
        kind = "bucket" if code == "NoSuchBucket" else "object"
        return ModelNotFoundError(
            f"the store has no such {kind} as in {url}; check the name and the endpoint"
        )
    cause = "an object was replaced meanwhile" if status == 412 else summary(error)
    return WeightCacheError(
        f"{url} could not be downloaded ({cause}); check the endpoint and the network, and try again",
        reason="DownloadFailed",
    )
