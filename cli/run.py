"""`mxtile run`."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from mxtile.cli import completion, options, output, streaming
from mxtile.formats.text import decode_text, read_text


def _prompt_text(prompt: str | None, file: Path | None) -> str | None:
    """None where the user is to be asked."""
    if prompt is not None:
        return prompt
    if file is not None and file != Path("-"):
        return read_text(file).removesuffix("\n")
    if sys.stdin is None:
        return ""
    if file is None and sys.stdin.isatty():
        return None
    return decode_text(sys.stdin.buffer.read(), "standard input").removesuffix("\n")


def command(
    path: Annotated[Path, typer.Argument(metavar="MODEL.gguf", help="The file to run.")],
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="The prompt.")] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", metavar="FILE", help="Read the prompt from a text file.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option("--n-predict", "-n", min=-1, metavar="N", help="The most tokens to generate; -1: no limit.")
    ] = -1,
    context_size: Annotated[
        int | None,
        typer.Option(
            "--ctx-size",
            "-c",
            min=0,
            metavar="N",
            help="Tokens of context; 0: as trained. Default: the prompt plus -n (or 8192), at most as trained.",
        ),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    system: Annotated[str | None, typer.Option("--system", metavar="TEXT", help="The system message.")] = None,
    temperature: Annotated[
        float | None, typer.Option("--temp", min=0, metavar="X", help="Temperature; 0 is greedy.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option("--top-k", min=0, metavar="N", help="Keep the N likeliest tokens; 0: all.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option("--top-p", min=0, max=1, metavar="X", help="Keep the likeliest tokens that sum to X; 1: all."),
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option("--min-p", min=0, max=1, metavar="X", help="Drop tokens under X times the likeliest; 0: none."),
    ] = None,
    repeat_penalty: Annotated[
        float | None,
        typer.Option("--repeat-penalty", min=0.001, max=1000, metavar="X", help="Discourage recent tokens; 1: off."),
    ] = None,
    repeat_last_n: Annotated[
        int, typer.Option("--repeat-last-n", min=0, metavar="N", help="How many tokens count as recent.")
    ] = 64,
    seed: Annotated[int, typer.Option("--seed", "-s", min=-1, metavar="N", help="Seed; -1: a random one.")] = -1,
    stops: Annotated[
        list[str] | None, typer.Option("--stop", metavar="TEXT", help="End the reply before this text. Repeatable.")
    ] = None,
    spec: Annotated[
        str,
        typer.Option(
            "--spec",
            show_default=False,
            metavar="ngram|mtp|DRAFT.gguf",
            autocompletion=completion.words_or_files("ngram", "mtp", files="*.gguf"),
            help="Guess tokens ahead from the context, the model's own head or a smaller model. Default: off.",
        ),
    ] = "off",
    longest_draft: Annotated[
        int | None,
        typer.Option(
            "--draft-max", min=1, max=options.LONGEST_DRAFT, metavar="N", help="The most guesses that a pass checks."
        ),
    ] = None,
    backend_name: options.BackendName = "auto",
    activations: options.Activations = "auto",
    threads: options.Threads = None,
    batch: options.Batch = 512,
    prefetch: options.Prefetch = options.DEFAULT_PREFETCH,
    moe_stream: streaming.MoeStream = False,
    cache: streaming.CacheSize = None,
    lanes: streaming.Lanes = None,
    overlap: streaming.Overlap = None,
    dropping: streaming.Dropping = None,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt, or chat with a model.

    With no prompt it reads standard input, or opens a chat on a terminal. Sampling settings default to the model's
    own, and otherwise to --temp 0.8 --top-k 40 --top-p 0.95 --min-p 0.05 --repeat-penalty 1.

    \b
    Examples:
      mxtile run smol.gguf -p "What is the capital of France?" --temp 0
      mxtile run smol.gguf --system "Mend the spelling." -f letter.txt --spec ngram
    """
    if prompt is not None and file is not None:
        raise typer.BadParameter("give the prompt with -p or with -f, not both")
    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw turns off")
    if longest_draft and spec == "off":
        raise typer.BadParameter("--draft-max needs --spec")
    streamed = streaming.settings(moe_stream, cache, lanes, overlap, dropping)
    streaming.require_lone_tokens([streamed], "--spec", spec != "off")
    text = _prompt_text(prompt, file)
    if text is None and as_json:
        raise typer.BadParameter("--json needs a prompt: -p, -f or text on standard input")

    from mxtile.cli import replies
    from mxtile.formats.tokenizer import Tokenizer
    from mxtile.native.backends import select_backend
    from mxtile.native.engine import Limits
    from mxtile.runtime.conversation import Conversation
    from mxtile.runtime.generation import Generator
    from mxtile.runtime.model import Model
    from mxtile.runtime.sampling import Sampler, Sampling
    from mxtile.runtime.speculation.method import Method
    from mxtile.runtime.speculation.pacing import Speculation

    model = Model.load(path)
    method = Method(spec, model)
    tokenizer = Tokenizer(model.file)
    conversation = Conversation(model.file, tokenizer, system, raw)
    sampling = Sampling.for_model(
        model.file,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        repeat_last_n=repeat_last_n,
    )
    seed = int.from_bytes(os.urandom(4)) if seed < 0 else seed
    sampler = Sampler(sampling, seed, tokenizer.padding_ids(model.program.logits.width))
    limit = None if max_tokens < 0 else max_tokens
    ids = [] if text is None else conversation.prompt(text)
    size = model.context_size(context_size, len(ids), None if text is None else limit, is_streamed=moe_stream)

    narrowing = options.narrowing(activations)
    backend = select_backend(backend_name, narrowing=narrowing, programs=method.programs, streaming=moe_stream)
    limits = Limits(size, batch, options.thread_count(threads), prefetch)
    with ExitStack() as stack:
        context, drafter = method.open(backend, limits, stack, streamed, narrowing)
        speculation = Speculation(drafter, longest_draft or options.LONGEST_DRAFT) if drafter else None
        generator = Generator(context, tokenizer, sampler, limit, stops or (), speculation)
        if text is None:
            replies.chat(generator, conversation)
        elif as_json:
            output.print_json(replies.record(generator, conversation, ids) | {"backend": backend.name, "seed": seed})
        else:
            reply = replies.stream(generator, conversation, ids)
            output.notice(f"{replies.timings(generator, reply)}; {backend.name}")
