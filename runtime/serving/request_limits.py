"""Limits on a request. docs/serving.md lists them all."""

from mxtile.formats.limits import Limit

BYTES = Limit(1 << 23, "bytes in a request")
SCHEMA_BYTES = Limit(1 << 18, "bytes of schema, grammar or tools")
TOOLS = Limit(256, "tools")
CHOICES = Limit(128, "replies to a request")
STOPS = Limit(64, "stop strings")
STOP_LENGTH = Limit(256, "characters in a stop string")
TOP_LOGPROBS = Limit(20, "alternatives to a token")
