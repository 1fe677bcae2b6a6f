"""A real model behind the server: an agent framework's whole tool loop, and JSON under a schema."""

import json

import jsonschema
import openai
import pytest

from mxtile.recipes.quantize import quantize
from tests.oracle import required
from tests.runtime.serving.servers import serving

pytestmark = pytest.mark.oracle


def served(tmp_path_factory, name):
    return serving(quantize(name, tmp_path_factory.mktemp("model") / "m.gguf", recipe="q8_0", threads=2).output)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    with served(tmp_path_factory, "ibm-granite/granite-3.1-1b-a400m-instruct") as server:
        yield server


@pytest.mark.full
@pytest.mark.parametrize("api", ["OpenAIChatCompletionsModel", "OpenAIResponsesModel"])
def test_an_agent_calls_its_tool_and_uses_the_result(granite, api):
    agents, asked = required.module("agents"), []
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def get_temperature(city: str) -> str:
        """Gets the current temperature in a city."""
        asked.append(city)
        return "It is 17 degrees Celsius."

    model = getattr(agents, api)("granite", openai.AsyncOpenAI(base_url=f"{granite.url}/v1", api_key="unused"))
    settings = agents.ModelSettings(temperature=0, max_tokens=200)
    agent = agents.Agent(
        "helper", instructions="Be brief.", tools=[get_temperature], model=model, model_settings=settings
    )
    result = agents.Runner.run_sync(agent, "What is the current temperature in Oslo?")
    assert asked == ["Oslo"] and "17" in result.final_output


def test_the_smallest_model_gives_valid_json_five_times_in_five(tmp_path_factory):
    name = {"type": "string", "maxLength": 40}
    schema = {"type": "object", "properties": {"city": name, "country": name}, "required": ["city", "country"]}
    with served(tmp_path_factory, "HuggingFaceTB/SmolLM2-135M-Instruct") as server:
        asked = [{"role": "user", "content": "Give the capital of France and its country, as JSON."}]
        shape = {"type": "json_schema", "json_schema": {"name": "place", "schema": schema}}
        found = server.openai.chat.completions.create(model="m", messages=asked, response_format=shape, n=5, seed=0)
    replies = [json.loads(choice.message.content) for choice in found.choices]
    for reply in replies:
        jsonschema.validate(reply, schema)
    assert {"city": "Paris", "country": "France"} in replies
