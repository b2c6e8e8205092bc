"""IAM authentication for Amazon MSK, through AWS's token signer."""

import os
import re
import time
from functools import lru_cache
from typing import Any

from mfi_worker.model.errors import FatalError, UsageError
from mfi_worker.model.extras import require_extra

_IAM_MECHANISM = "AWS_MSK_IAM"
"""The Java client's name for the mechanism. librdkafka implements it as OAUTHBEARER."""
_MECHANISM_PROPERTIES = ("sasl.mechanism", "sasl.mechanisms")
_REGION_PATTERN = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com")
_TOKEN_CACHE_SECONDS = 60
"""Clients share a token, since the signer may request credentials from AWS on every call."""


def apply_iam_authentication(user_properties: dict[str, str], brokers: str) -> dict[str, Any]:
    """Returns `user_properties` with AWS_MSK_IAM, if set, replaced by OAUTHBEARER and a callback.

    Generates the first token, so that missing credentials are reported before any client exists.
    """
    mechanisms = (user_properties.get(name, "").upper() for name in _MECHANISM_PROPERTIES)
    if _IAM_MECHANISM not in mechanisms:
        return user_properties
    region = _find_region(brokers)
    with require_extra("msk", _IAM_MECHANISM):
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

    @lru_cache(1)
    def generate_token(cache_period: float) -> tuple[str, float]:
        token, expiry_ms = MSKAuthTokenProvider.generate_auth_token(region)
        return token, expiry_ms / 1000

    def get_token(oauth_config: str | None) -> tuple[str, float]:
        """Returns a token and its expiry in epoch seconds, as `oauth_cb` must."""
        return generate_token(time.time() // _TOKEN_CACHE_SECONDS)

    try:
        get_token(None)
    except Exception as error:
        raise FatalError(
            f"AWS's signer returned no token ({type(error).__name__}). Give it AWS credentials: "
            "a role, AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None
    other_properties = {
        name: value for name, value in user_properties.items() if name not in _MECHANISM_PROPERTIES
    }
    return {
        "security.protocol": "SASL_SSL",
        **other_properties,
        "sasl.mechanism": "OAUTHBEARER",
        "oauth_cb": get_token,
    }


def _find_region(brokers: str) -> str:
    """Returns the AWS region in the brokers' host names, or else the environment's."""
    match = _REGION_PATTERN.search(brokers)
    region = match[1] if match else os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    if not region:
        raise UsageError(
            f"{_IAM_MECHANISM} needs a region, and --brokers names none: set AWS_REGION."
        )
    return region
