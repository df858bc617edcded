"""Requests to object stores and web servers, through obstore. source.py builds on these.

obstore retries throttling, 5xx replies, resets and short reads for a few seconds. Every failure
becomes an `OSError` whose `strerror` is the cause. A server's own text is never passed on, because
it may repeat a credential.
"""

import errno
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from feeder._core.errors import DataError, StorageUnavailableError

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ClientConfig, RetryConfig

SCHEMES = ("s3://", "gs://", "az://", "hf://", "https://", "http://")

Stamp = tuple[int, int]
"""The version of a file: its size in bytes and its modification time in nanoseconds.

An object in a store has a hash of its ETag in place of the time. That is the same in a listing and
in a reply, and it shows two writes within one second.
"""

PARALLEL_REQUESTS = 32
"""How many threads a scan uses for requests, whose time is mostly waiting."""

RETRIES: "RetryConfig" = {
    "max_retries": 8,
    "retry_timeout": timedelta(seconds=10),
    "backoff": {
        "init_backoff": timedelta(milliseconds=50),
        "max_backoff": timedelta(seconds=2),
        "base": 3,
    },
}
# Plain http is used only where a URL or an endpoint variable asks for it. A large range may take
# long, so the limit is on a stalled connection rather than on the request.
_CLIENT: "ClientConfig" = {"allow_http": True, "timeout": "1h", "read_timeout": "20s"}
_LISTING_TRIES = 4

_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_TOKEN",
    "hf": "HF_TOKEN",
}
# The providers send these with the status 400.
_BAD_CREDENTIAL_CODES = (
    *("ExpiredToken", "InvalidToken", "TokenRefreshRequired", "InvalidSecurity"),
    "InvalidAuthenticationInfo",
)
_WRONG_REGION_CODES = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")


class StoreUnavailableError(ConnectionError):
    """The store did not answer, throttled or failed, through all retries. It may come back."""


def is_url(path: object) -> bool:
    return str(path).startswith(SCHEMES)


def has_listing(path: object) -> bool:
    return not str(path).startswith(("https://", "http://"))


def is_writable(url: str) -> bool:
    return url.startswith(("s3://", "gs://", "az://"))


def put(url: str, content: Path | bytes) -> None:
    """Upload bytes or a local file. The object appears whole or not at all."""
    with explain_errors(url):
        store, key = locate(url)
        store.put(key, content)


def get_range(url: str, start: int, stop: int) -> tuple[memoryview, Stamp]:
    """GET the bytes [start, stop), or fewer if the object ends first, and the object's version."""
    try:
        with explain_errors(url):
            store, key = locate(url)
            reply = store.get(key, options={"range": (start, stop)})
            stamp = stamp_of(reply.meta)
            return memoryview(reply.bytes()), stamp
    except OSError as error:
        if error.errno != errno.ERANGE:
            raise
    return memoryview(b""), head(url)


def head(url: str) -> Stamp:
    with explain_errors(url):
        store, key = locate(url)
        return stamp_of(store.head(key))


def list_objects(url: str, recursive: bool) -> dict[str, Stamp | None]:
    """The objects below `url`, by their relative paths. A folder has None. It reads all pages."""
    # obstore does not retry a page that ends early.
    for _ in range(_LISTING_TRIES - 1):
        try:
            return _list_objects(url, recursive)
        except StoreUnavailableError as error:
            if error.errno != errno.ECONNABORTED:
                raise
    return _list_objects(url, recursive)


def _list_objects(url: str, recursive: bool) -> dict[str, Stamp | None]:
    with explain_errors(url):
        store, prefix = locate(url)
        if recursive:
            objects, folders = (meta for page in store.list(prefix) for meta in page), []
        else:
            listing = store.list_with_delimiter(prefix)
            objects, folders = listing["objects"], listing["common_prefixes"]
        start = len(prefix) + bool(prefix)
        found = {meta["path"][start:]: stamp_of(meta) for meta in objects}
    # Consoles mark a folder with an empty object, which is listed with no name.
    found.pop("", None)
    return found | dict.fromkeys(folder[start:] for folder in folders)


def stamp_of(meta: "ObjectMeta") -> Stamp:
    # Azure quotes an ETag in a reply, but not in a listing.
    version = (meta["e_tag"] or str(meta["last_modified"])).removeprefix("W/").strip('"')
    return meta["size"], hash_version(version)


def hash_version(version: str) -> int:
    """56 bits. As a time they are before 1973, so an object never seems to be still changing."""
    return int.from_bytes(hashlib.blake2b(version.encode(), digest_size=7).digest(), "little")


def locate(url: str) -> tuple[Any, str]:
    """The obstore store of a URL's bucket or host, and the object's key in it."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return _store(scheme, bucket), key if has_listing(url) else unquote(key)


@cache
def _store(scheme: str, bucket: str) -> Any:
    try:
        from obstore import store

        options = _aws_options() if scheme == "s3" else {}
    except ImportError:
        raise DataError(
            f"Reading {scheme}:// needs obstore and botocore. "
            'Install them with: pip install "speech-feeder[remote]"'
        ) from None
    kinds: dict[str, Any] = {"s3": store.S3Store, "gs": store.GCSStore, "az": store.AzureStore}
    kind, name = (kinds[scheme], bucket) if scheme in kinds else (store.HTTPStore, None)
    return kind(
        name or f"{scheme}://{bucket}", client_options=_CLIENT, retry_config=RETRIES, **options
    )


def _aws_options() -> dict[str, Any]:
    """Finds credentials as the AWS tools do. obstore by itself reads no profile from ~/.aws."""
    if "AWS_ACCESS_KEY_ID" in os.environ or "AWS_SKIP_SIGNATURE" in os.environ:
        return {}
    import botocore.session

    session = botocore.session.Session()
    region = os.environ.get("AWS_REGION") or session.get_config_variable("region")
    options = {"region": region} if region else {}
    endpoint = session.get_scoped_config().get("endpoint_url")
    if endpoint and not any(name.startswith("AWS_ENDPOINT") for name in os.environ):
        options["endpoint"] = endpoint
    if (credentials := session.get_credentials()) is None:
        return options | {"skip_signature": True}

    def provide() -> dict[str, Any]:
        # botocore renews credentials ten minutes or more before they expire.
        key, secret, token = credentials.get_frozen_credentials()[:3]
        expiry = datetime.now(timezone.utc) + timedelta(minutes=8)
        return dict(access_key_id=key, secret_access_key=secret, token=token, expires_at=expiry)  # noqa: C408

    return options | {"credential_provider": provide}


@contextmanager
def explain_errors(url: str) -> Iterator[None]:
    """Turns the errors of obstore and botocore into an `OSError` that is safe to show."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        raise _explain(url, error) from None


@contextmanager
def stopping_scans(url: str, *also: type[OSError]) -> Iterator[None]:
    """Raises a `DataError` for an outage, and for the errors in `also`.

    A scan leaves out a file that raises `OSError`. These say nothing about the file, so the index
    would silently lack good clips.
    """
    kinds: tuple[type[OSError], ...] = (StoreUnavailableError, *also)
    try:
        yield
    except kinds as error:
        kind = StorageUnavailableError if isinstance(error, StoreUnavailableError) else DataError
        raise kind(f"Cannot read {url}: {error.strerror}.") from error


def _explain(url: str, error: Exception) -> OSError:
    text = str(error).partition("\n\nDebug source")[0]
    if status := re.search(r"status code: (\d{3})", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return status_error(url, int(status[1]), code[1] if code else "")
    if "redirect without LOCATION" in text:
        return status_error(url, 301)
    if "body error" in text or "response body" in text:
        return StoreUnavailableError(
            errno.ECONNABORTED, "the object store's replies ended early", url
        )
    if "HTTP error" in text:
        if "certificate" in str(error).lower():
            cause = (
                "the server's certificate is not trusted; set SSL_CERT_FILE to the certificate of "
                "the authority that signed it"
            )
            return OSError(errno.EPROTO, cause, url)
        return StoreUnavailableError(errno.EHOSTUNREACH, "the object store did not answer", url)
    if "Range request not supported" in text or "non-partial response" in text:
        return OSError(errno.ENOTSUP, "the server does not support range requests", url)
    # What is left is about names and settings. It may quote a URL with a signed query.
    return OSError(errno.EINVAL, re.sub(r"\?\S+|(?<=//)\S+@", "", text).rstrip("."), url)


def status_error(url: str, status: int, code: str = "") -> OSError:
    """The error for an HTTP status, and for the provider's own name of it."""
    reply, scheme = f"(HTTP {status} {code}".rstrip() + ")", url.partition(":")[0]
    if status in (408, 429) or status >= 500 or code == "RequestTimeout":
        what = "is throttling requests" if status in (429, 503) else "failed"
        return StoreUnavailableError(errno.EAGAIN, f"the object store {what} {reply}", url)
    if status in (404, 410):
        what = "bucket" if code in ("NoSuchBucket", "ContainerNotFound") else "object"
        return FileNotFoundError(errno.ENOENT, f"no such {what} {reply}", url)
    if code in ("InvalidObjectState", "BlobArchived"):
        return OSError(errno.ENODATA, f"the object is archived {reply}; restore it", url)
    if status in (401, 403) or code in _BAD_CREDENTIAL_CODES:
        names = _CREDENTIALS.get(scheme)
        remedy = f"; check the credentials ({names}) and their permissions" if names else ""
        return PermissionError(errno.EACCES, f"access was refused {reply}{remedy}", url)
    if scheme == "s3" and (status == 301 or code in _WRONG_REGION_CODES):
        return OSError(
            errno.EINVAL, f"the bucket is in another region {reply}; set AWS_REGION", url
        )
    number = errno.ERANGE if status == 416 else errno.EINVAL
    return OSError(number, f"the object store refused the request {reply}", url)
