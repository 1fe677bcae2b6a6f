import re

import pytest

from mxtile.formats.tokenizer.chat_template import ChatTemplate
from mxtile.system.errors import MxtileError


def render(source):
    return ChatTemplate(source, {"eos_token": "</s>"}, "m.gguf").render([{"role": "user", "content": "<é> {{ 1 }}"}])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ messages[0].content }}{{ eos_token }}{{ bos_token }}", "<é> {{ 1 }}</s>"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é> {{ 1 }}"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ {'b': 1, 'a': 2} | tojson(false, none, (',', ':'), true) }}", '{"a":2,"b":1}'),
        ("  {% if add_generation_prompt and tools is none %}\nyes\n  {% endif %}\n", "yes\n"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("a{% generation %}b{% endgeneration %}c", "abc"),
    ],
)
def test_what_templates_rely_on(source, expected):
    assert render(source) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{% for part in messages[0].content if part.type == 'text' %}{{ part.text }}{% endfor %}",
        "{{ messages[0].content[0]['text'] + '' }}",
        "{{ messages[0].content if messages[0].content is string else 'parts' }}",
    ],
)
def test_a_message_comes_in_parts_only_where_the_template_needs_that(source):
    assert render(source) == "<é> {{ 1 }}"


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
