import pytest

from mxtile.recipes.quantize import quantize
from tests.runtime.chat.templates import TAGGED, template
from tests.runtime.serving.servers import serving
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import edit_json


@pytest.fixture(scope="session")
def agent_gguf(tmp_path_factory):
    """A tiny model whose template has thoughts and tools."""
    folder = write_checkpoint(tmp_path_factory.mktemp("agent") / "llama")
    edit_json(folder / "tokenizer_config.json", chat_template="{{ note }}" + template(TAGGED, thinks=True))
    return quantize(str(folder), folder.parent / "agent.gguf", calibration="none").output


@pytest.fixture(scope="module")
def server(agent_gguf):
    with serving(agent_gguf) as client:
        yield client
