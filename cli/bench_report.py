"""What `mxtile bench` prints."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mxtile.cli import output
from mxtile.runtime.benchmark.ratios import Ratio
from mxtile.runtime.benchmark.report import Report
from mxtile.runtime.benchmark.results import SETTINGS, Comparison, Result, Setup
from mxtile.runtime.streaming.figures import StreamFigures, as_record
from mxtile.system.cpu_info import cpu_name

PEER_SETTINGS = ("threads", "batch_size")
SERVED_KEYS = {"prefill_rate": "prefill_tokens_per_second", "decode_rate": "decode_tokens_per_second"}
SERVED_KEYS |= {"output_rate": "output_tokens_per_second", "first_token_seconds": "first_token_seconds"}

Record = dict[str, Any]
Namer = Callable[[Setup], str]


def namer(results: Sequence[Result]) -> Namer:
    """Returns a function that labels a setup by its model and only the settings that vary between results."""
    setups = list(dict.fromkeys(result.setup for result in results))
    ours = [setup for setup in setups if not setup.peer]
    seen = {key: {getattr(setup, key) for setup in (setups if key in PEER_SETTINGS else ours)} for key in SETTINGS}
    varied = [key for key, values in seen.items() if len(values - {None, 0 if key == "threads" else None}) > 1]

    def name(setup: Setup, is_short: bool) -> str:
        model = Path(setup.model).name if is_short and setup.threads else setup.model
        if setup.peer:
            model = f"peer {list(dict.fromkeys(s.peer for s in setups if s.peer)).index(setup.peer) + 1}: {model}"
        keys = [key for key in varied if getattr(setup, key) is not None and (key in PEER_SETTINGS or not setup.peer)]
        return " ".join([model, *(SETTINGS[key].format(getattr(setup, key)) for key in keys)])

    is_short = len({name(setup, True) for setup in setups}) == len(setups)
    return lambda setup: name(setup, is_short)


def _served_record(result: Result) -> Record:
    if not (served := result.served):
        return {}
    figures = {SERVED_KEYS[name]: value for name, value in asdict(served).items()}
    hashes = [sample.token_hash for sample in result.samples]
    return {"clients": result.workload.clients, **figures, "token_hashes": hashes, "page_faults": None}


def _record(result: Result) -> Record:
    setup, work = asdict(result.setup), result.work
    limit, share = result.share() or (None, None)
    return {
        "model": setup.pop("model"),
        "test": result.workload.name,
        "depth": result.workload.depth,
        **setup,
        "tokens_per_second": result.median,
        "stdev": result.stdev,
        "samples": result.rates,
        "page_faults": [sample.page_faults for sample in result.samples],
        "token_hashes": None if result.setup.peer else [sample.token_hash for sample in result.samples],
        "drafted": [sample.drafted for sample in result.samples] if result.workload.kind == "gen" else None,
        "accepted": [sample.accepted for sample in result.samples] if result.workload.kind == "gen" else None,
        **as_record(result.streamed),
        "bytes_per_second": work and work.bytes * result.median,
        "products_per_second": work and work.products * result.median,
        "limit": limit,
        "share_of_limit": share,
        "error": result.error,
        "fault": result.fault,
    } | _served_record(result)


def _bounds(ratio: Ratio) -> Record:
    low, high = ratio.interval or (None, None)
    return {"ratio": ratio.value, "low": low, "high": high}


def _ratio_record(comparison: Comparison) -> Record:
    return _bounds(comparison.ratio) | {"verdict": comparison.ratio.verdict}


def print_json(report: Report) -> None:
    records = [_record(result) for result in report.results]
    for record, result in zip(records, report.results, strict=True):
        if result.profile:
            record["profile"] = [
                {"op": op.name, "seconds": op.seconds, "bytes": op.work.bytes, "products": op.work.products}
                for op in result.profile
            ]
    comparisons = [
        {"result": report.results.index(c.result), "against": c.other and report.results.index(c.other)}
        | _ratio_record(c)
        | {"gate": c.gate}
        | {SERVED_KEYS[name]: _bounds(ratio) for name, ratio in c.served.items()}
        for c in report.comparisons
    ]
    peaks = [{"threads": threads, **asdict(found)} for threads, found in report.peaks.items()]
    output.print_json({"results": records, "comparisons": comparisons, "machine": {"cpu": cpu_name(), "peaks": peaks}})


def print_csv(report: Report) -> None:
    """Prints a row for each result. The values of several comparisons are separated by semicolons."""
    name, records = namer(report.results), []
    for result in report.results:
        compared = [
            {"against": name(c.other.setup) if c.other else "baseline"} | _ratio_record(c)
            for c in report.comparisons
            if c.result is result
        ]
        columns = {
            key: ";".join("" if entry[key] is None else str(entry[key]) for entry in compared)
            for key in ("against", "ratio", "low", "high", "verdict")
        }
        records.append(_record(result) | columns | {"cpu": cpu_name()})
    rows = [[" ".join(map(str, x)) if isinstance(x, list | tuple) else x for x in r.values()] for r in records]
    output.print_csv(list(records[0]), rows)


def _result_row(result: Result, name: Namer) -> list[object]:
    setup, work, share = result.setup, result.work, result.share()
    note = f" ({', '.join(setup.converted_from)} run as q8_0)" if setup.converted_from else ""
    facts = [name(setup) + note, setup.target or "-", setup.threads, setup.layout or "-", result.workload.label]
    if result.fault:
        return [*facts, "WRONG", "-", "-", "-", "-"]
    rates = [f"{amount * result.median / 1e9:.1f}" for amount in (work.bytes, work.products)] if work else ["-", "-"]
    reached = f"{share[1]:.0%} of {share[0]}" if share else "-"
    return [*facts, f"{result.median:.2f}", f"{result.stdev:.2f}", *rates, reached]


def _served_row(result: Result, name: Namer) -> list[object]:
    facts = [name(result.setup), result.workload.label]
    if result.fault or not (served := result.served):
        return [*facts, "WRONG", *"------"]
    rates = result.median, result.stdev, served.output_rate, served.prefill_rate, served.decode_rate
    hashes = {sample.token_hash for sample in result.samples}
    shown = hashes.pop() if len(hashes) == 1 else f"{len(hashes)} different"
    return [*facts, *(f"{rate:.2f}" for rate in rates), f"{served.first_token_seconds:.3f}", shown]


def _comparison_row(comparison: Comparison, name: Namer) -> list[object]:
    result, other, ratio = comparison.result, comparison.other, comparison.ratio
    interval = "{:.3f} to {:.3f}".format(*ratio.interval) if ratio.interval else "-"
    against = name(other.setup) if other else "baseline"
    return [name(result.setup), against, result.workload.label, f"{ratio.value:.3f}", interval, ratio.verdict]


def _streaming_row(result: Result, figures: StreamFigures, name: Namer) -> list[object]:
    times = figures.compute_seconds, figures.expert_seconds, figures.stall_seconds, figures.reading_seconds
    amounts = (result.setup.cache_bytes or 0) / 1e6, *(seconds * 1e3 for seconds in times), figures.bytes_read / 1e6
    shares = f"{figures.hit_rate:.1%}", f"{figures.dropped_share:.1%}"
    return [name(result.setup), result.workload.label, *(f"{amount:.1f}" for amount in amounts), *shares]


def _profile_rows(result: Result) -> list[list[str]]:
    total = sum(op.seconds for op in result.profile)
    return [
        [op.name, f"{op.seconds * 1e3:.3f}", f"{op.seconds / total:.1%}"]
        + [f"{amount / op.seconds / 1e9:.1f}" if amount else "-" for amount in (op.work.bytes, op.work.products)]
        for op in result.profile
    ]


def print_tables(report: Report, is_markdown: bool) -> None:
    show, name = output.print_markdown if is_markdown else output.print_table, namer(report.results)
    headers = ["model", "backend", "threads", "layout", "test", "tokens/s", "stdev", "GB/s", "GMAC/s", "limit"]
    if report.results[0].workload.kind == "serve":
        headers = ["server", "test", "tokens/s", "stdev", "output/s", "prefill/s", "decode/s", "first token s", "hash"]
        show(headers, [_served_row(result, name) for result in report.results], range(2, 8))
    else:
        show(headers, [_result_row(result, name) for result in report.results], {2, 5, 6, 7, 8})
    if streamed := [_streaming_row(result, figures, name) for result in report.results if (figures := result.streamed)]:
        output.print_text("")
        headers = ["for a token", "test", "cache MB", "compute ms", "of experts", "stall ms", "reading ms", "MB read"]
        show([*headers, "hits", "dropped"], streamed, range(2, 10))
    if report.comparisons:
        output.print_text("")
        headers = ["model", "against", "test", "ratio", "95% interval", "verdict"]
        show(headers, [_comparison_row(comparison, name) for comparison in report.comparisons], {3})
    for result in report.results:
        if result.profile:
            output.print_text("")
            title = f"{name(result.setup)}, {result.workload.label}"
            show([title, "ms/token", "share", "GB/s", "GMAC/s"], _profile_rows(result), {1, 2, 3, 4})
    peers = dict.fromkeys(result.setup.peer for result in report.results if result.setup.peer)
    lines = [f"CPU: {cpu_name()}", *(f"Peer {number}: {command}" for number, command in enumerate(peers, 1))]
    lines += [
        f"{name(r.setup)}, {r.workload.label}: {sum(s.accepted for s in r.samples)} of {drafted} draft tokens accepted"
        for r in report.results
        if (drafted := sum(sample.drafted for sample in r.samples))
    ]
    lines += [
        f"With {threads} thread{'s' * (threads > 1)} it reads {peaks.bytes_per_second / 1e9:.1f} GB/s, and multiplies "
        f"{peaks.integer_products_per_second / 1e9:.0f} GMAC/s in 8 bits "
        f"or {peaks.float_products_per_second / 1e9:.0f} in F32"
        for threads, peaks in report.peaks.items()
    ]
    lines = [f"- {output.markdown_text(line)}" if is_markdown else output.one_line(line) for line in lines]
    output.print_text("\n".join(["", *lines]))
