"""The server's figures, in Prometheus's text format."""

from collections.abc import Iterator, Mapping

from mxtile.runtime.serving.service import Service

CONTENT_TYPE = "text/plain; version=0.0.4"


def _family(name: str, meaning: str, values: Mapping[str, float]) -> Iterator[str]:
    yield f"# HELP mxtile_{name} {meaning}"
    yield f"# TYPE mxtile_{name} {'counter' if name.endswith('_total') else 'gauge'}"
    yield from (f"mxtile_{name}{labels} {value}" for labels, value in values.items())


def exposition(service: Service, statuses: Mapping[int, int]) -> str:
    scheduler, totals = service.scheduler, service.totals
    free, idle = scheduler.pool.free, scheduler.prefixes.idle_pages
    figures = {
        "replies_running": ("Replies that are being generated.", len(scheduler.running)),
        "replies_waiting": ("Replies that wait for a slot or for pages.", len(scheduler.waiting)),
        "kv_pages": ("Pages in the KV cache.", scheduler.pool.size),
        "kv_pages_used": ("Pages that running replies hold.", max(scheduler.pool.size - free - idle, 0)),
        "kv_pages_cached": ("Pages that only the prefix cache holds.", idle),
        "preemptions_total": ("Times that a reply gave up its pages.", scheduler.preemptions),
        "replies_total": ("Replies that have ended after their prompt was read.", totals.replies),
        "prompt_tokens_total": ("Their prompts' tokens.", totals.prompt_tokens),
        "cached_tokens_total": ("Those of them that were found in the prefix cache.", totals.cached_tokens),
        "generated_tokens_total": ("The tokens that they generated.", totals.generated_tokens),
        "drafted_tokens_total": ("The draft tokens that they checked.", totals.drafted_tokens),
        "accepted_tokens_total": ("Those of them that were right.", totals.accepted_tokens),
        "prefill_seconds_total": ("Their time from getting a slot to the first token.", totals.prefill_seconds),
        "decode_seconds_total": ("Their time from the first token to the last.", totals.decode_seconds),
    }
    lines = [line for name, (meaning, value) in figures.items() for line in _family(name, meaning, {"": value})]
    by_status = {f'{{status="{status}"}}': count for status, count in sorted(statuses.items())}
    return "\n".join([*lines, *_family("http_responses_total", "Responses, by status.", by_status), ""])
