"""Short templates with the structure of some families' own, and replies as those models write them."""

import re
from dataclasses import dataclass, replace

from mxtile.runtime.chat.messages import Tool
from tests.runtime.chat.templates import each_argument, each_call, template
from tests.tokenizer_families import SMOLLM2

STOP = {"type": "object", "properties": {"to": {"type": "string"}, "at": {"type": "number"}}, "required": ["to"]}
PROPERTIES = {
    "text": {"type": "string", "description": "Any."},
    "n": {"type": "integer", "default": 1},
    "flag": {"type": "boolean"},
    "stops": {"type": "array", "items": STOP},
}
TOOLS = [Tool("get", "Gets.", {"type": "object", "properties": PROPERTIES, "required": ["n"]}), Tool("now", "Tells.")]
ARGUMENTS = {"text": '7 "é", }', "n": 7, "flag": True, "stops": [{"to": "A", "at": 1.5}]}
_JSON = '{"text": "7 \\"é\\", }", "n": 7, "flag": true, "stops": [{"to": "A", "at": 1.5}]}'
_COMPACT = '{"text":"7 \\"é\\", }","n":7,"flag":true,"stops":[{"to":"A","at":1.5}]}'
_PLAIN = {"text": '7 "é", }', "n": "7", "flag": "true", "stops": '[{"to": "A", "at": 1.5}]'}


@dataclass(frozen=True)
class Family:
    source: str
    tokens: str
    """Its added tokens, of which the first is EOS."""
    calls: str
    """A call of `get` with `ARGUMENTS`, then one of `now` if it `is_parallel`, and the token that ends the reply."""
    answer: str
    """An answer of `{}`, and the token that ends the reply."""
    thought: str = ""
    """The thought `Hm.`, as far as the prompt has not begun it."""
    is_parallel: bool = True

    def write(self, folder, is_special=True):
        eos, *others = self.tokens.split()
        added = {eos: {}} | {token: {"special": is_special} for token in others}
        added = {token: flags for token, flags in added.items() if token not in SMOLLM2.first}
        return replace(SMOLLM2, last=added, template=self.source, ends=(eos,), settings={"eos_token": eos}).write(
            folder
        )


def _each_message(body, before="", opening=""):
    calls = "{% for m in messages %}{% set calls = m.tool_calls or [] %}"
    return before + calls + body + "{% endfor %}{% if add_generation_prompt %}" + opening + "{% endif %}"


def _pairs(form, values):
    return "".join(form.format(*pair) for pair in values.items())


_HARMONY = _each_message(
    "{{ raise_exception('tags') if '<|channel|>' in m.content }}"
    "{{ raise_exception('both') if calls and m.content and m.thinking }}"
    "{% if m.role == 'assistant' %}{% set is_last = loop.last and not add_generation_prompt %}"
    "{% if m.thinking and (calls or is_last) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if calls %}<|start|>assistant to=functions.{{ calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if is_last else '<|end|>' }}"
    "{% endif %}{% else %}<|start|>{{ m.name or m.role }}<|message|>{{ m.content }}<|end|>{% endif %}",
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }} {{ tools | tojson }}<|end|>",
    "<|start|>assistant",
)
_GEMMA4 = (
    "{% macro write(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v | dictsort %}{{ ',' if not loop.first }}{{ k }}:{{ write(w) }}{% endfor %}}"
    "{% elif v is sequence %}[{% for w in v %}{{ ',' if not loop.first }}{{ write(w) }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "<|turn>system {{ '<|think|>' if enable_thinking }}{{ write(tools) if tools }}<turn|>"
    "{% for m in messages if m.role != 'tool' %}<|turn>{{ m.role }}\n{% set calls = m.tool_calls or [] %}"
    "{% if calls and m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}"
    + each_call("<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>")
    + "{{ '<|tool_response>' if calls }}{% for c in calls %}{% for r in messages if r.tool_call_id == c.id %}"
    "{{ r.name }}{{ write(r.content) }}<tool_response|>{% endfor %}{% endfor %}"
    "{{ m.content }}{{ '<turn|>' if m.content }}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>assistant\n"
    "{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}{% endif %}"
)
_GLM = _each_message(
    "<|{{ m.role | replace('tool', 'observation') }}|>{{ '\\n' }}"
    "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    + each_call(
        "{{ '\\n' }}<tool_call>{{ f.name }}\n"
        + each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>{{ v if v is string else v | tojson }}</arg_value>\n")
        + "</tool_call>"
    ),
    "{{ tools | tojson }}",
    "<|assistant|>{{ '\\n<think></think>' if enable_thinking is false }}",
)
_DEEPSEEK = _each_message(
    "{% if m.content is none %}<|Assistant|><|calls|>"
    + each_call("<|call|>function<|sep|>{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```<|/call|>", "\n")
    + "{{ '<|/calls|><|eos|>' if calls[1:] }}{% elif m.role == 'assistant' %}<|Assistant|>{{ m.content }}<|eos|>"
    "{% else %}{{ '<|output|>' if m.role == 'tool' else '<|User|>' }}{{ m.content }}{% endif %}",
    opening="<|Assistant|><think>\n",
)
_KIMI_CALLS = "<|tool_calls_section_begin|>%s<|tool_calls_section_end|>"
_KIMI_CALL = "<|tool_call_begin|>%s<|tool_call_argument_begin|>%s<|tool_call_end|>"
_KIMI = Family(
    template(_KIMI_CALLS % each_call(_KIMI_CALL % ("{{ c.id }}", "{{ f.arguments | tojson }}"))) + "{# <think> #}",
    "<|im_end|> <think> </think> " + " ".join(re.findall("<[^>]+>", _KIMI_CALLS + _KIMI_CALL)),
    _KIMI_CALLS % (_KIMI_CALL % ("functions.get:9", _COMPACT) + _KIMI_CALL % ("functions.now:10", "{}")) + "<|im_end|>",
    "{}<|im_end|>",
    "<think>Hm.</think>",
)
_LFM2 = Family(
    template(),
    "<|im_end|> <|tool_call_start|> <|tool_call_end|>",
    '<|tool_call_start|>[get(text="7 \\"é\\", }", n=7, flag=True, stops=[{"to": "A", "at": 1.5}]), now()]'
    "<|tool_call_end|><|im_end|>",
    "{}<|im_end|>",
)
_PYTHON = each_call("{{ f.name }}(" + each_argument("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")", ", ")
_XML = each_argument(
    "<parameter={{ k }}>\n{{ v | tojson if v is sequence and v is not string else v }}\n</parameter>\n"
)
_LISTED = each_call('{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}', ", ")

FAMILIES = {
    "gpt-oss": Family(
        _HARMONY,
        "<|return|> <|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>",
        f"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{_COMPACT}<|call|>",
        "<|channel|>final<|message|>{}<|return|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        is_parallel=False,
    ),
    "Gemma 4": Family(
        _GEMMA4,
        '<|tool_response> <eos> <|turn> <turn|> <|think|> <|channel> <channel|> <|"|> <|tool_call> <tool_call|> '
        "<tool_response|>",
        '<|tool_call>call:get{flag:true,n:7,stops:[{at:1.5,to:<|"|>A<|"|>}],text:<|"|>7 "é", }<|"|>}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|><|tool_response>",
        "{}<turn|>",
        "<|channel>thought\nHm.\n<channel|>",
    ),
    "GLM-4.6": Family(
        _GLM,
        "<|endoftext|> <|system|> <|user|> <|assistant|> <|observation|> <think> </think> <tool_call> </tool_call> "
        "<arg_key> </arg_key> <arg_value> </arg_value>",
        "\n<tool_call>get\n"
        + _pairs("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", _PLAIN)
        + "</tool_call>\n<tool_call>now\n</tool_call><|observation|>",
        "\n{}<|user|>",
        "\n<think>Hm.</think>",
    ),
    "DeepSeek R1": Family(
        _DEEPSEEK,
        "<|eos|> <|User|> <|Assistant|> <|calls|> <|/calls|> <|call|> <|/call|> <|sep|> <|output|> <think> </think>",
        f"<|calls|><|call|>function<|sep|>get\n```json\n{_JSON}\n```<|/call|>\n"
        "<|call|>function<|sep|>now\n```json\n{}\n```<|/call|><|/calls|><|eos|>",
        "{}<|eos|>",
        "Hm.\n</think>\n\n",
    ),
    "Kimi K2": _KIMI,
    "Kimi K2, changing a list": replace(_KIMI, source=_KIMI.source.replace("c.id", "[].append(c.id)")),
    "LFM2": _LFM2,
    "LFM2.5": replace(
        _LFM2,
        source=template(f"<|tool_call_start|>[{_PYTHON}]<|tool_call_end|>"),
        calls="<|tool_call_start|>[get(text='7 \"é\", }', n=7, flag=True, stops=[{'to': 'A', 'at': 1.5}]), now()]"
        "<|tool_call_end|><|im_end|>",
    ),
    "Nemotron 3": Family(
        template(
            each_call("<tool_call>\n<function={{ f.name }}>\n" + _XML + "</function>\n</tool_call>\n"),
            thinks=True,
            opening="<think>\n",
        ),
        "<|im_end|> <think> </think> <tool_call> </tool_call>",
        "<tool_call>\n<function=get>\n"
        + _pairs("<parameter={}>\n{}\n</parameter>\n", _PLAIN | {"flag": "True"})
        + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>\n<|im_end|>",
        "{}<|im_end|>",
        "Hm.\n</think>\n",
    ),
    "Nemotron Nano v2": Family(
        _each_message(
            "<|im_start|>{{ m.role }}\n{{ '<think>' if loop.last and m.role == 'assistant' and not calls }}"
            "{{ m.content }}{% if calls %}<TOOLCALL>[" + _LISTED + "]</TOOLCALL>{% endif %}<|im_end|>",
            "{{ tools | tojson }}",
            "<|im_start|>assistant\n<think>\n",
        ),
        "<|im_end|>",
        f'<TOOLCALL>[{{"name": "get", "arguments": {_JSON}}}, {{"name": "now", "arguments": {{}}}}]</TOOLCALL>\n'
        "<|im_end|>",
        "{}<|im_end|>",
        "Hm.\n</think>\n\n",
    ),
    "Phi-4-mini": Family(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}"
        "<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}",
        "<|end|> <|system|> <|user|> <|assistant|> <|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
        f'<|tool_call|>[{{"name": "get", "arguments": {_JSON}}}, {{"name": "now", "arguments": {{}}}}]'
        "<|/tool_call|><|end|>",
        "{}<|end|>",
    ),
    "Ministral 3": Family(
        _each_message(
            "{% if m.content is string %}{{ m.content if m.role == 'assistant' else '[INST]' + m.content + '[/INST]' }}"
            "{% else %}{% for p in m.content %}{{ p.text or '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}"
            "{% endif %}"
            + each_call("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}")
            + "{{ '</s>' if m.role == 'assistant' }}",
            "{{ tools | tojson }}",
        ),
        "</s> [INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS]",
        f"[TOOL_CALLS]get[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}</s>",
        "{}</s>",
        "[THINK]Hm.[/THINK]",
    ),
}
