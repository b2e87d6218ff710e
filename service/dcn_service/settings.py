"""Everything that can be set on the service. Each field is also the variable `DCN_<FIELD>`."""

import difflib
import logging
import os
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from dcn.cpus import available_cpus
from dcn.errors import SettingsError
from dcn.features import Record

logger = logging.getLogger(__name__)


class ServiceSettings(Record):
    model: Path
    name: str | None = None  # in replies, instead of the folder's name
    host: str = Field(default="127.0.0.1", min_length=1)  # an empty one would mean every address
    port: int = Field(default=8000, ge=0, le=65535)
    workers: int = Field(default_factory=available_cpus, ge=1, le=256)
    api_key: str | None = Field(default=None, repr=False, min_length=1)
    extra_features: Literal["error", "ignore"] = "error"
    output_name: str = Field(default="predictions", min_length=1)  # of the tensor in Open Inference replies

    max_candidates: PositiveInt = 10_000
    max_body_bytes: PositiveInt = 16 * 2**20
    max_list: PositiveInt = 1000
    max_wait_ms: PositiveFloat = 100.0  # for a turn, before a 503
    upload_timeout: PositiveFloat = 10.0  # seconds for a whole request to arrive
    max_buffered_bytes: PositiveInt = 128 * 2**20  # of all the bodies that one worker holds
    keep_alive_seconds: PositiveInt = 620  # longer than load balancers', so that they close first
    drain_seconds: PositiveInt = 20
    poll_seconds: PositiveFloat = 1.0

    metrics: bool = True
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    request_log: Path | None = None  # a folder
    request_log_share: float = Field(default=0.01, ge=0, le=1)
    request_log_bytes: PositiveInt = 2**30

    @classmethod
    def from_env(cls, **flags: object) -> "ServiceSettings":
        """Flags win over variables. A flag that is None and a variable that is empty are not set."""
        fields = {f"DCN_{field.upper()}": field for field in cls.model_fields}
        given: dict[str, object] = {}
        for variable, value in os.environ.items():
            if variable == "DCN_PORT" and "://" in value:
                continue  # Kubernetes sets this for a Service named dcn
            if variable in fields and value:
                given[fields[variable]] = value.strip()  # a secret made with echo ends in a newline
            elif value and (near := difflib.get_close_matches(variable, fields, 1, cutoff=0.9)):
                logger.warning("%s is not a setting. Did you mean %s?", variable, near[0])
        flagged = {field: value for field, value in flags.items() if value is not None}
        try:
            return cls.model_validate(given | flagged)
        except ValidationError as error:
            first = error.errors()[0]
            field = str(first["loc"][0])
            if field == "model" and first["type"] == "missing":
                raise SettingsError("Name the model's folder: `dcn serve MODEL`, or set DCN_MODEL") from None
            source = "--" + field.replace("_", "-") if field in flagged else f"DCN_{field.upper()}"
            raise SettingsError(f"{source}: {first['msg']}") from None
