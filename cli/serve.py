"""`mxtile serve`."""

from pathlib import Path
from typing import Annotated

import typer

from mxtile.cli import options, output
from mxtile.cli.dry_run import print_placement
from mxtile.cli.engine_options import require_single_token_decode, with_engine_options
from mxtile.formats.limits import DEFAULT_PARALLEL, DEFAULT_QUEUE
from mxtile.runtime.engine_options import EngineOptions


@with_engine_options
def command(
    engine: EngineOptions,
    path: Annotated[
        Path, typer.Argument(metavar="MODEL.gguf", parser=options.model_argument, help="The file to serve.")
    ],
    host: Annotated[
        str, typer.Option("--host", metavar="ADDRESS", help="Where to listen. Any but loopback needs --api-key.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option("--port", min=0, max=65535, metavar="N", help="0: any free one.")] = 8080,
    key: Annotated[
        str | None,
        typer.Option("--api-key", metavar="KEY", envvar="MXTILE_API_KEY", help="The key that clients have to send."),
    ] = None,
    hosts: Annotated[
        options.Words,
        typer.Option("--allow-host", metavar="NAME", help="Another name by which clients may call it. Repeatable."),
    ] = None,
    origins: Annotated[
        options.Words,
        typer.Option("--allow-origin", metavar="URL", help="A web page's origin that may use it. Repeatable."),
    ] = None,
    alias: Annotated[
        str | None,
        typer.Option("--alias", "-a", metavar="NAME", help="The model's name in responses. Default: the file's."),
    ] = None,
    parallel: options.Parallel = DEFAULT_PARALLEL,
    queue: Annotated[
        int, typer.Option("--max-queue", min=0, metavar="N", help="The requests that may wait; more get status 429.")
    ] = DEFAULT_QUEUE,
    context_size: Annotated[
        int | None,
        typer.Option(
            "--ctx-size",
            "-c",
            min=0,
            metavar="N",
            help="Each request's context; 0: the trained one. Default: as much of that as the KV cache holds.",
        ),
    ] = None,
    kv_tokens: Annotated[
        int | None,
        typer.Option(
            "--kv-size",
            min=1,
            max=1 << 28,
            metavar="N",
            help="The tokens of KV cache that all requests share. Default: what fits in half the spare memory.",
        ),
    ] = None,
    idle_tokens: Annotated[
        int | None,
        typer.Option(
            "--prefix-cache",
            min=0,
            metavar="N",
            help="The tokens of past prompts to keep; 0: none. Default: 16384, or twice the longest prompt.",
        ),
    ] = None,
    spec: options.Spec = "off",
    longest_draft: options.LongestDraft = None,
    dry_run: options.DryRun = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the address as one JSON object, when ready.")] = False,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs.

    SIGTERM lets the requests that have arrived finish. Ctrl-C stops at once.

    \b
    Examples:
      mxtile serve smol.gguf
      curl localhost:8080/v1/chat/completions -d '{"messages": [{"role": "user", "content": "Hello"}]}'
    """
    longest_draft = options.draft_limit(spec, longest_draft)
    if key is not None and not (key.isascii() and key.isprintable() and key.strip() == key != ""):
        raise typer.BadParameter("it should be printable ASCII, and not empty", param_hint="--api-key")
    require_single_token_decode([engine], "serve", is_given=True)

    from mxtile.formats.tokenizer.chat_template import start_renderer

    start_renderer()
    from mxtile.runtime.model import Model
    from mxtile.runtime.serving.access import Access
    from mxtile.runtime.serving.application import Application
    from mxtile.runtime.serving.server import Server, bind, url_of
    from mxtile.runtime.serving.service import Capacity, Service
    from mxtile.system import signals

    access = Access(host, key, options.split_words(hosts), [each.rstrip("/") for each in options.split_words(origins)])
    capacity = Capacity(
        parallel=parallel,
        context=context_size,
        kv_tokens=kv_tokens,
        idle_tokens=idle_tokens,
        speculation=spec,
        longest_draft=longest_draft,
    )
    if dry_run:
        return print_placement(Model.load(path), engine, spec, capacity, as_json)
    with bind(access, port) as listener, Service(Model.load(path), engine, capacity) as service:
        name, url, context = alias or path.name, url_of(listener), service.limits.context

        def announce() -> None:
            output.notice(f"Serving {name} at {url}, with a context of {context} tokens; {service.backend.name}")
            if as_json:
                facts = {"url": url, "model": name, "context": context, "parallel": parallel}
                output.print_json(facts | {"backend": service.backend.name})

        server = Server(Application(service, name, access, queue), listener)
        with signals.draining(server.drain):
            server.serve_until_drained(announce)
