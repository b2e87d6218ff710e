"""Which requests are scored, and by which protocol's adapter."""

import re
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from dcn_service.calls import Route, form_for

HEALTH = ("/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready")

_MODEL = r"(?P<model>[^/]+)(?:/versions/(?P<version>[0-9]{1,18}))?"
_SCORING = {
    re.compile("/predict/?"): ("/predict", "predict"),
    re.compile("/debug/encoding"): ("/debug/encoding", "encoding"),
    re.compile(f"/v2/models/{_MODEL}/infer"): ("/v2/models/{model}/infer", "oip"),
    re.compile(f"/v1/models/{_MODEL}:predict"): ("/v1/models/{model}:predict", "tensorflow"),
}


@lru_cache(maxsize=128)
def route_of(target: bytes) -> Route:
    path = path_of(target)
    for pattern, (label, adapter) in _SCORING.items():
        if found := pattern.fullmatch(path):
            model, version = (found.groupdict().get(part) for part in ("model", "version"))
            return Route(label, form_for(path), adapter, model, int(version) if version else None)
    return Route("other", form_for(path), is_open=path in HEALTH)


def path_of(target: bytes) -> str:
    text = target.decode(errors="replace").partition("?")[0]
    if not text.startswith("/"):  # as a proxy is sent it
        with suppress(ValueError):
            text = urlsplit(text).path
    return unquote(text)
