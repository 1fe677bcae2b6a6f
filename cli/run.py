"""`mxtile run`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from mxtile.cli import completion, options, output, prompts
from mxtile.cli.engine_options import require_single_token_decode, with_engine_options
from mxtile.runtime.engine_options import EngineOptions


@with_engine_options
def command(
    engine: EngineOptions,
    path: Annotated[Path, typer.Argument(metavar="MODEL.gguf", parser=options.model_argument, help="The file to run.")],
    texts: Annotated[list[str] | None, typer.Option("--prompt", "-p", metavar="TEXT", help="The prompt.")] = None,
    files: Annotated[
        list[Path] | None,
        typer.Option("--file", "-f", metavar="FILE", help="Add a text file to the prompt; -: standard input."),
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
            help="Context size; 0: the trained one. Default: the prompt plus -n (or 8192), up to the trained one.",
        ),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    system: Annotated[str | None, typer.Option("--system", metavar="TEXT", help="The system message.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--template-var", metavar="NAME=JSON", help="Set a variable of the chat template. Repeatable."),
    ] = None,
    no_think: Annotated[bool, typer.Option("--no-think", help="Have the chat template turn thinking off.")] = False,
    special: Annotated[bool, typer.Option("--special", help="Print the special tokens that are generated.")] = False,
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
        typer.Option("--min-p", min=0, max=1, metavar="X", help="Drop tokens under X times as likely as the top one."),
    ] = None,
    repeat_penalty: Annotated[
        float | None,
        typer.Option("--repeat-penalty", min=0.001, max=1000, metavar="X", help="Discourage recent tokens; 1: off."),
    ] = None,
    repeat_last_n: Annotated[
        int | None,
        typer.Option("--repeat-last-n", min=-1, metavar="N", help="How many tokens count as recent; -1: all."),
    ] = None,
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
            help="Speculative decoding with n-grams, the model's MTP head or a draft model. Default: off.",
        ),
    ] = "off",
    longest_draft: Annotated[
        int | None,
        typer.Option(
            "--draft-max", min=1, max=options.LONGEST_DRAFT, metavar="N", help="The most draft tokens in a pass."
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt, or chat with a model.

    With no prompt it reads standard input, or opens a chat on a terminal. Sampling settings default to the model's
    own, and those that it leaves out are neutral. For a model with none they are --temp 0.8 --top-k 40 --top-p 0.95
    --min-p 0.05 --repeat-penalty 1.

    \b
    Examples:
      mxtile run smol.gguf -p "What is the capital of France?" --temp 0
      mxtile run smol.gguf --system "Fix the spelling." -f letter.txt --spec ngram
    """
    variables = prompts.template_variables(assignments or ())
    for flag, is_given in (("--system", system is not None), ("--template-var", variables), ("--no-think", no_think)):
        if raw and is_given:
            raise typer.BadParameter(f"{flag} needs the chat template, which --raw turns off")
    if longest_draft and spec == "off":
        raise typer.BadParameter("--draft-max needs --spec")
    require_single_token_decode([engine], "--spec", spec != "off")
    sources = prompts.prompt_files(texts or (), files or ())
    if (is_chat := not (texts or sources)) and as_json:
        raise typer.BadParameter("--json needs a prompt: -p, -f or text on standard input")

    from mxtile.formats.tokenizer.chat_template import start_renderer

    if not raw:
        start_renderer()
    from mxtile.cli import replies
    from mxtile.formats.tokenizer.encoding import Tokenizer, as_unicode
    from mxtile.runtime.generation.conversation import Conversation
    from mxtile.runtime.generation.generator import Generator
    from mxtile.runtime.generation.sampling import Sampler, Sampling
    from mxtile.runtime.model import Model
    from mxtile.runtime.speculation.method import Method
    from mxtile.runtime.speculation.pacing import Speculation

    engine.limits(context_size or 1)  # Checks -c before the prompt.
    model = Model.load(path)
    method = Method(spec, model)
    tokenizer = Tokenizer(model.file)
    conversation = Conversation(model.file, tokenizer, system, raw, variables, not no_think)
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
    sampler = Sampler(sampling, seed, tokenizer.banned_ids(model.program.logits.width))
    limit = None if max_tokens < 0 else max_tokens
    blocks = prompts.prompt_blocks(texts or (), sources)
    ids = [] if is_chat else conversation.prompt(conversation.gather(blocks, context_size or model.trained_context))
    size = model.context_size(context_size, len(ids), None if is_chat else limit, is_streamed=bool(engine.streaming))

    backend = engine.select_backend(method.programs)
    with prompts.naming_unread_input(sources), ExitStack() as stack:
        context, drafter = method.open(backend, engine, size, stack, None if is_chat else limit)
        speculation = Speculation(drafter, longest_draft or options.LONGEST_DRAFT) if drafter else None
        generator = Generator(
            context, tokenizer, sampler, limit, list(map(as_unicode, stops or ())), speculation, special
        )
        if is_chat:
            replies.chat(generator, conversation)
        elif as_json:
            output.print_json(replies.record(generator, conversation, ids) | {"backend": backend.name, "seed": seed})
        else:
            reply = replies.stream(generator, conversation, ids)
            output.notice(f"{replies.timings(generator, reply)}; {backend.name}")
