"""A model with harmony's channels, from the server and from `mxtile run`."""

import json

import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.keys import TOKENS
from mxtile.recipes.quantize import quantize
from mxtile.runtime.generation.sampling import Sampler
from tests.cli.test_run import type_into_chat
from tests.runtime.chat.families import ARGUMENTS, FAMILIES, TOOLS
from tests.runtime.serving.servers import serving
from tests.tiny_models import write_checkpoint

HARMONY, GEMMA = FAMILIES["gpt-oss"], FAMILIES["Gemma 4"]
HI = [{"role": "user", "content": "Hi"}]
RETOLD = "<think>\nHm.\n</think>\n\n{}\n"


def tiny(folder, family):
    write_checkpoint(folder / "llama", tokenizer=lambda its: len(family.write(its).metadata[TOKENS]))
    return quantize(str(folder / "llama"), folder / "tiny.gguf", calibration="none").output


@pytest.fixture(scope="module")
def harmony(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("harmony"), HARMONY)


@pytest.fixture
def script(monkeypatch):
    """Makes a model write a text. Returns a list, which gets the prompt of each reply."""

    def dictate(path, text):
        tokenizer, prompts = Tokenizer(open_gguf(path)), []
        tokens = tokenizer.encode(text)
        pending = []

        def sample(self, logits, history):
            if not pending:
                pending.extend(tokens)
                prompts.append("".join(tokenizer.special_text(t) or tokenizer.token_bytes(t).decode() for t in history))
            assert logits[pending[0]] > float("-inf"), "the grammar refuses it"
            return pending.pop(0)

        monkeypatch.setattr(Sampler, "sample", sample)
        return prompts

    return dictate


def test_each_api_gets_the_channels_apart_and_passes_on_the_effort(harmony, script):
    with serving(harmony, context=4096) as server:
        prompts = script(harmony, HARMONY.thought + HARMONY.answer)
        chat = server.openai.chat.completions.create(model="m", messages=HI, reasoning_effort="high").choices[0]
        assert (chat.message.reasoning_content, chat.message.content, chat.finish_reason) == ("Hm.", "{}", "stop")
        assert server.openai.responses.create(model="m", input="Hi", reasoning={"effort": "low"}).output_text == "{}"
        body = {"messages": HI, "max_tokens": 99, "output_config": {"effort": "max"}}
        assert [block["type"] for block in server.call("/v1/messages", body)[1]["content"]] == ["thinking", "text"]
        assert [prompt.split()[1] for prompt in prompts] == ["high", "low", "high"]
        assert server.call("/v1/chat/completions", {"messages": HI, "reasoning_effort": "utmost"})[0] == 400

        script(harmony, HARMONY.thought + HARMONY.calls)
        tools = [tool.declaration for tool in TOOLS]
        chunks = list(server.openai.chat.completions.create(model="m", messages=HI, tools=tools, stream=True))
        calls = [call.function for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
        assert (calls[0].name, json.loads("".join(call.arguments for call in calls))) == ("get", ARGUMENTS)
        assert chunks[-1].choices[0].finish_reason == "tool_calls"


def test_run_prints_the_thought_between_the_usual_tags(mxtile, harmony, script, tmp_path):
    script(harmony, HARMONY.thought + HARMONY.answer)
    (messages := tmp_path / "messages.json").write_text(json.dumps(HI))
    assert mxtile("run", harmony, "-p", "Hi").out == mxtile("run", harmony, "--messages", messages).out == RETOLD
    assert mxtile("run", harmony, "-p", "Hi", "--special").out == HARMONY.thought + HARMONY.answer + "\n"
    prompts = script(harmony, "A<|return|>")
    assert mxtile("run", harmony, "-p", "Hi", "--no-think").out == "A\n" and prompts[0].endswith("final<|message|>")
    script(gemma := tiny(tmp_path, GEMMA), GEMMA.thought + GEMMA.answer)
    assert mxtile("run", gemma, "-p", "Hi", "--template-var", "enable_thinking=true").out == RETOLD


def test_a_chat_remembers_only_the_answer(mxtile, harmony, script, monkeypatch):
    prompts = script(harmony, HARMONY.thought + HARMONY.answer)
    type_into_chat(monkeypatch, "Hi", "More")
    assert mxtile("run", harmony).out == RETOLD * 2
    assert "Hi<|end|><|start|>assistant<|channel|>final<|message|>{}<|end|><|start|>user" in prompts[1]
