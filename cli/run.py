"""`mxtile run`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from mxtile.cli import options, output, prompts
from mxtile.cli.dry_run import print_placement
from mxtile.cli.engine_options import require_single_token_decode, with_engine_options
from mxtile.formats.limits import DEFAULT_PARALLEL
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
    messages: Annotated[
        Path | None,
        typer.Option("--messages", metavar="FILE.json", help="Reply to these messages, in OpenAI's form."),
    ] = None,
    schema: Annotated[
        Path | None,
        typer.Option("--json-schema", metavar="FILE.json", help="Hold the reply to this JSON schema."),
    ] = None,
    lines: Annotated[
        Path | None,
        typer.Option(
            "--batch", metavar="FILE.jsonl", help="Answer each line's prompt or messages, with a line of JSON."
        ),
    ] = None,
    parallel: options.Parallel = DEFAULT_PARALLEL,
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
    spec: options.Spec = "off",
    longest_draft: options.LongestDraft = None,
    dry_run: options.DryRun = False,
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
      mxtile run smol.gguf -p "Name a city and its country." --json-schema city.json
      mxtile run smol.gguf --batch questions.jsonl -n 200 > answers.jsonl
    """
    variables = prompts.template_variables(assignments or ())
    templated = {"--system": system is not None, "--template-var": variables, "--no-think": no_think}
    for flag, is_given in (templated | {"--messages": messages}).items():
        if raw and is_given:
            raise typer.BadParameter(f"{flag} needs the chat template, which --raw turns off")
    longest_draft = options.draft_limit(spec, longest_draft)
    require_single_token_decode([engine], "--spec", spec != "off")
    require_single_token_decode([engine], "--batch", lines is not None)
    if lines and (texts or files or messages):
        raise typer.BadParameter("--batch takes no -p, -f or --messages; its lines hold the prompts")
    sources = (files or ()) if messages or lines or dry_run else prompts.prompt_files(texts or (), files or ())
    if [*sources, messages, schema, lines].count(prompts.STANDARD_INPUT) > max(
        sources.count(prompts.STANDARD_INPUT), 1
    ):
        raise typer.BadParameter("only one option can read standard input")
    if (is_chat := not (texts or sources or messages or lines)) and (as_json or schema) and not dry_run:
        flag = "--json" if as_json else "--json-schema"
        raise typer.BadParameter(f"{flag} needs a prompt: -p, -f or text on standard input")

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
    stops = list(map(as_unicode, stops or ()))
    blocks = prompts.prompt_blocks(texts or (), sources)
    text = "" if is_chat else conversation.gather(blocks, context_size or model.trained_context)
    if messages or schema or lines:
        from mxtile.cli import scheduled
        from mxtile.runtime.serving.batch import Defaults
        from mxtile.runtime.serving.requests import Prompter
        from mxtile.runtime.serving.service import Capacity

        settings: dict[str, object] = {
            "seed": seed,
            "max_tokens": max_tokens,
            "stop": stops,
            "chat_template_kwargs": variables,
        }
        settings["json_schema"] = schema and scheduled.read_object(schema)
        defaults = Defaults(conversation.is_chat, settings, system and as_unicode(system), raw, not no_think, special)
        capacity = Capacity(parallel=parallel, context=context_size, speculation=spec, longest_draft=longest_draft)
        if dry_run:
            return print_placement(model, engine, spec, capacity, as_json)
        prompter = Prompter(model, tokenizer, context_size or model.trained_context, sampling)
        if lines:
            return scheduled.answer_lines(prompter, engine, capacity, defaults, lines)
        entry = (scheduled.read_object(messages, "messages") if messages else {}) | ({"prompt": text} if text else {})
        with prompts.naming_unread_input([*sources, *filter(None, (messages, schema))]):
            return scheduled.answer(prompter, engine, capacity, defaults, entry, messages or "the request", as_json)

    seed = int.from_bytes(os.urandom(4)) if seed < 0 else seed
    sampler = Sampler(sampling, seed, tokenizer.banned_ids(model.program.logits.width))
    limit = None if max_tokens < 0 else max_tokens
    ids = [] if is_chat else conversation.prompt(text)
    size = model.context_size(context_size, len(ids), None if is_chat else limit, is_streamed=bool(engine.streaming))
    if dry_run:
        return print_placement(model, engine, spec, size, as_json)

    backend = engine.select_backend(method.programs(engine.threads))
    with prompts.naming_unread_input(sources), ExitStack() as stack:
        ((context, drafter),) = method.open(backend, engine, engine.limits(size), stack, None if is_chat else limit)
        speculation = Speculation(drafter, longest_draft) if drafter else None
        generator = Generator(context, tokenizer, sampler, limit, stops, speculation, special)
        if is_chat:
            replies.chat(generator, conversation)
        elif as_json:
            output.print_json(replies.record(generator, conversation, ids) | {"backend": backend.name, "seed": seed})
        else:
            reply = replies.stream(generator, conversation, ids)
            output.notice(f"{replies.timings(reply, bool(speculation))}; {backend.name}")
