"""`mxtile inspect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mxtile.cli.options import Json
from mxtile.cli.output import human_bytes, one_line, print_json, print_table, print_text, progress_bar
from mxtile.cli.tensor_tables import print_formats, print_tensors
from mxtile.system.errors import MxtileError

MAX_CELL = 60
MAX_PROBLEMS = 20
CHECKSUM_WORDS = {
    "match": "Verified: sizes and scales are sound, and every tensor matches its checksum",
    "absent": "Sizes and scales are sound. The file has no checksum, so a changed weight would go unnoticed",
    "stale": "Sizes and scales are sound. Another tool rewrote the weights, so the checksums no longer apply",
}


def _scale(scale: float | list[float]) -> str:
    low, high = (min(scale), max(scale)) if isinstance(scale, list) else (scale, scale)
    return f"{low:.5g}" if low == high else f"{low:.5g} to {high:.5g}"


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return f"(length {value['length']:,})"
    text = f"{value:.7g}" if isinstance(value, float) else str(value)
    if isinstance(value, list):
        text = f"[{', '.join(map(_value, value))}]"
    return text if len(text) <= MAX_CELL else text[: MAX_CELL - 3] + "..."


def _calibration(facts: dict[str, Any]) -> str:
    method, tokens = _value(facts["method"]), _value(facts["tokens"])
    words = {
        "text": f"{tokens} tokens of text",
        "self": f"{tokens} tokens of built-in or generated text",
        "None": "not recorded",
    }
    words |= {"none": "not calibrated", "imatrix": "an importance matrix only"}
    return f"{words.get(method, method)}; {'with' if facts['input_scales'] else 'no'} input scales"


def _print_summary(summary: dict[str, Any], tensors: bool) -> None:
    facts = [(key, _value(summary[key])) for key in ("name", "architecture", "recipe") if summary[key] is not None]
    facts += [("calibration", _calibration(summary["calibration"]))]
    facts += [("weights", f"{summary['weights']:,}"), ("size", human_bytes(summary["bytes"]))]
    print_table((), [*facts, ("bits per weight", f"{summary['bits_per_weight']:.2f}")])
    print_text("")
    print_formats(summary["formats"])
    print_text("")
    print_table(("key", "value"), [(key, _value(value)) for key, value in summary["metadata"].items()])
    if tensors:
        print_text("")
        listed = summary["tensors"]
        scales = {f"{kind} scale": [_scale(t[f"{kind}_scale"]) for t in listed] for kind in ("weight", "input")}
        print_tensors(listed, scales)


def _print_verdict(checksum: str, problems: list[str]) -> None:
    lines = [f"FAILED: {one_line(problem)}" for problem in problems[:MAX_PROBLEMS]] or [CHECKSUM_WORDS[checksum]]
    if len(problems) > MAX_PROBLEMS:
        lines.append(f"and {len(problems) - MAX_PROBLEMS} more, which --json lists")
    print_text("\n".join(["", *lines]))


def command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.gguf", help="The file to describe.")],
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor with its format and scales.")] = False,
    check: Annotated[bool, typer.Option("--verify", help="Read all data; check sizes, scales and checksums.")] = False,
    json: Json = False,
) -> None:
    """Show a GGUF's architecture, size, formats and metadata.

    \b
    Examples:
      mxtile inspect smol.gguf --tensors
      mxtile inspect smol.gguf --verify
    """
    from mxtile.formats.gguf.checked_files import forget_check
    from mxtile.formats.gguf.reader import open_gguf
    from mxtile.formats.gguf.summary import summarize
    from mxtile.formats.gguf.verify import verify

    file = open_gguf(model)
    summary, verdict = summarize(file, despite_damage=check), None
    if check:
        with progress_bar("Verifying") as progress:
            verdict = verify(file, progress)
        summary["verify"] = {"ok": not verdict.problems, **vars(verdict)}
    if json:
        print_json(summary)
    else:
        _print_summary(summary, tensors)
        if verdict:
            _print_verdict(verdict.checksum, verdict.problems)
    if verdict and verdict.problems:
        forget_check(file)
        raise MxtileError(f"{model} is damaged: {verdict.problems[0]}. Download or quantize it again")
