import re

import pytest

from mxtile.formats.chat import ChatTemplate
from mxtile.formats.errors import MxtileError


def render(source):
    return ChatTemplate(source, {"eos_token": "</s>"}, "m.gguf").render([{"role": "user", "content": "<é> {{ 1 }}"}])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ messages[0].content }}{{ eos_token }}{{ bos_token }}", "<é> {{ 1 }}</s>"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é> {{ 1 }}"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("  {% if add_generation_prompt and tools is none %}\nyes\n  {% endif %}\n", "yes\n"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("a{% generation %}b{% endgeneration %}c", "abc"),
    ],
)
def test_what_templates_rely_on(source, expected):
    assert render(source) == expected


def test_the_date():
    assert re.fullmatch(r"20\d\d-\d\d", render("{{ strftime_now('%Y-%m') }}"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "cannot be read"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
    ],
)
def test_failures_name_the_file(source, cause):
    with pytest.raises(MxtileError, match=rf"m\.gguf: .*{cause}.*--raw"):
        render(source)
