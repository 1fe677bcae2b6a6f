"""`mxtile eval`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from mxtile.cli import options, output
from mxtile.cli.engine_options import with_engine_options
from mxtile.cli.options import Style
from mxtile.runtime.engine_options import EngineOptions

PLAIN_COLUMNS = {"bits": "{bits_per_weight:.2f}", "perplexity": "{ppl:.4f} +/- {ppl_error:.4f}"}
COMPARED_COLUMNS = {
    "ratio": "{ppl_ratio:.4f} +/- {ppl_ratio_error:.4f}",
    "mean KLD": "{kld_mean:.6f} +/- {kld_mean_error:.6f}",
    "median": "{kld_median:.5f}",
    "99%": "{kld_p99:.4f}",
    "99.9%": "{kld_p999:.4f}",
    "max": "{kld_max:.4f}",
    "RMS dp": "{delta_p_rms:.2%}",
    "same top": "{same_top:.2%}",
}
STREAMED_COLUMNS = {"hits": "{hit_rate:.1%}", "dropped": "{dropped_share:.1%}"}

Record = Mapping[str, Any]


def _print_table(records: Sequence[Record], further: Mapping[str, str], style: Style) -> None:
    if style is Style.CSV:
        output.print_csv(list(records[0]), [list(record.values()) for record in records])
        return
    columns = {**PLAIN_COLUMNS, **further}
    rows = [
        [record["model"], output.human_bytes(record["bytes"]), *(cell.format_map(record) for cell in columns.values())]
        for record in records
    ]
    show = output.print_markdown if style is Style.MARKDOWN else output.print_table
    show(["model", "size", *columns], rows, range(1, len(columns) + 2))


def _plot(path: Path, records: Sequence[Record], title: str, force: bool) -> None:
    from mxtile.cli.plots import Point, plot_divergence

    distinct = len({record["model"].name for record in records}) == len(records)
    points = [
        Point(r["model"].name if distinct else str(r["model"]), r["bytes"], r["kld_mean"], r["kld_mean_error"])
        for r in records
    ]
    plot_divergence(path, points, title, force)


def _gate(records: Sequence[Record], limit: float) -> None:
    missed = [record for record in records if record["kld_mean"] > limit]
    for record in missed:
        output.notice(f"{record['model']}: mean KL divergence {record['kld_mean']:.6g} is above --max-kld {limit:g}")
    if missed:
        raise typer.Exit(options.GATE_MISSED)


@with_engine_options
def command(
    engine: EngineOptions,
    text: Annotated[Path, typer.Option("--text", "-f", metavar="FILE", help="The text to predict.")],
    models: options.Models = None,
    reference: Annotated[
        str | None,
        typer.Option(
            "--reference",
            metavar="SOURCE|FILE",
            help="A checkpoint, a GGUF, or a logits file from --save-reference or llama-perplexity.",
        ),
    ] = None,
    revision: options.Revision = None,
    save: Annotated[
        Path | None,
        typer.Option("--save-reference", metavar="FILE.kld", help="Write the reference's logits, for later runs."),
    ] = None,
    chunks: Annotated[
        int | None, typer.Option("--chunks", min=1, metavar="N", help="Use only the first N chunks. Default: all.")
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            "--ctx-size", "-c", min=3, metavar="N", help="Tokens in a chunk. Default: 512, or the logits file's."
        ),
    ] = None,
    parse_special: Annotated[
        bool,
        typer.Option("--parse-special", help="Take special tokens that the text spells out as such, as for a chat."),
    ] = False,
    max_kld: Annotated[
        float | None,
        typer.Option("--max-kld", min=0, metavar="X", help="Exit with status 3 if a mean KL divergence is above X."),
    ] = None,
    style: options.Format = None,
    plot: options.Plot = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity, and KL divergence from a reference.

    The text is cut into chunks and the second half of each is scored, as llama-perplexity does it.

    \b
    Examples:
      mxtile eval smol-*.gguf --text wiki.test.raw --reference HuggingFaceTB/SmolLM2-135M-Instruct --chunks 8
      mxtile eval --text wiki.test.raw --reference ./checkpoint --chunks 40 --save-reference smol.kld
      mxtile eval smol.gguf --text wiki.test.raw --reference smol.kld --max-kld 0.02
    """
    for flag, given in {"--save-reference": save, "--max-kld": max_kld, "--plot": plot, "--revision": revision}.items():
        if given is not None and reference is None:
            raise typer.BadParameter(f"{flag} needs --reference")
    if not models and (save is None or plot or max_kld is not None):
        raise typer.BadParameter("name at least one MODEL.gguf")
    if max_kld is not None and math.isnan(max_kld):
        raise typer.BadParameter("--max-kld should be a number")
    if plot and save and plot.resolve() == save.resolve():
        raise typer.BadParameter("--plot and --save-reference name the same file")
    style = options.chosen_style(style, as_json)

    from mxtile.cli.plots import check_plot
    from mxtile.formats.gguf.reader import distinct_models
    from mxtile.runtime.evaluation.evaluator import SAVE_FLAG, Evaluation

    evaluation = Evaluation(
        distinct_models(models or ()),
        text,
        reference,
        engine,
        revision=revision,
        context=context,
        chunks=chunks,
        parse_special=parse_special,
    )
    evaluation.check_outputs({flag: path for flag, path in (("--plot", plot), (SAVE_FLAG, save)) if path}, force)
    if plot:
        check_plot(plot)
    backend, activations = engine.select_backend(evaluation.programs), engine.activation_dtype
    with output.progress_bar("Evaluating") as progress:
        results = evaluation.run(backend, save=save, force=force, progress=progress)
    records = [
        {"model": result.model, "bytes": result.bytes, "bits_per_weight": result.bits_per_weight}
        | dataclasses.asdict(result.figures)
        | {key: result.streamed and getattr(result.streamed, key) for key in ("hit_rate", "dropped_share")}
        for result in results
    ]
    (chunks, context), scored = evaluation.chunks.tokens.shape, len(evaluation.chunks.following())
    extent = f"{chunks} chunk{'s' * (chunks > 1)} of {context} tokens"
    if style is Style.JSON:
        facts = {"reference": reference, "text": text, "chunks": chunks, "context": context, "scored_tokens": scored}
        facts |= {"backend": backend.name, "activations": activations, "cache_type": engine.cache_type}
        output.print_json({"results": records, **facts})
    else:
        if records:
            further = (COMPARED_COLUMNS if reference else {}) | (STREAMED_COLUMNS if engine.streaming else {})
            _print_table(records, further, style)
        rounded = f", activations in {activations.upper()}" if activations else ""
        rounded += f", KV cache in {engine.cache_type.upper()}" * (engine.cache_type != "f16")
        known = f"; reference perplexity {results[0].figures.reference_ppl:.4f}" if results and reference else ""
        output.notice(f"{extent}, {scored} scored{known}; {backend.name}{rounded}")
    if save:
        output.notice(f"Wrote {save}: {output.human_bytes(save.stat().st_size)}")
    if plot:
        _plot(plot, records, f"{text.name}, {extent}", force)
    if max_kld is not None:
        _gate(records, max_kld)
