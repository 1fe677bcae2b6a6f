"""Tiny tokenizers and chat templates with the structure of each family's real ones."""

import json
import zlib
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer.bpe import SHORT_TEXT
from mxtile.formats.tokenizer.encoding import Detokenizer, Tokenizer
from mxtile.formats.tokenizer.vocabulary import tokenizer_metadata
from mxtile.runtime.generation.conversation import Conversation
from tests.tiny_tokenizer import BYTE_LEVEL, added_token, byte_alphabet

AWKWARD = [
    "Hello, world! It's John's; they'LL say \"we'd've\".",
    "  two leading,   three inside, and trailing    ",
    "a\r\nb\n\n\nc\t\td \n e\r",
    "1 22 333 4444 3.14159 -0.5e-10 x86_64  42\n\n7 ١٢٣ ½",
    "👩‍👩‍👧‍👦 🙂🙃 🇯🇵 ❤️",
    "日本語のテキスト、中文。한국어 русский عربي हिन्दी",
    "café cafe\u0301 ﬁ \u00a0\u200b\u2028 ▁ Ġ",
    "def f(x):\n    return {'a': x ** 2}  # <|im_end|> <|end_of_text|><|im_start",
    "=" * 300 + " " * 100 + "a" * 200,
]
STORED_DIGESTS = Path(__file__).with_name("formats") / "tokenizer" / "transformers_text.json"
"""`digests` of transformers' answers. `python -m tests.oracle.test_families` writes it."""
SPARE_ROWS = 8


@cache
def _vocabulary(byte_level):
    """Every run of up to four symbols in the texts is a token, so that a cut in the wrong place changes the ids."""
    if byte_level:
        alphabet = byte_alphabet()
        runs = ["".join(alphabet[byte] for byte in text.encode()) for text in AWKWARD]
    else:
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127)), *"\né日本🙂"]
        runs = ["▁" + text.replace(" ", "▁") for text in AWKWARD]
    found = {run[at : at + size] for run in runs for size in (2, 3, 4) for at in range(len(run) - size + 1)}
    spelled = (token for token in found if set(token).issubset(alphabet))
    longer = sorted(spelled, key=lambda token: (len(token), zlib.crc32(token.encode()), token))
    # The last token has no merge, so only `ignore_merges` reaches it.
    return [*alphabet, *longer, "Hello"], [[token[:-1], token[-1]] for token in longer]


def _sequence(kind, *steps):
    return {"type": "Sequence", kind: list(steps)}


def _words(digits):
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}|"
        r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return _sequence("pretokenizers", split, BYTE_LEVEL | {"use_regex": False})


def _late_digits(individual):
    punctuation = {"type": "Punctuation", "behavior": "Contiguous"}
    return _sequence("pretokenizers", punctuation, BYTE_LEVEL, {"type": "Digits", "individual_digits": individual})


def _replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _leading(token, index):
    mark, first, second = (
        {"SpecialToken": {"id": token, "type_id": 0}},
        *({"Sequence": {"id": name, "type_id": 0}} for name in "AB"),
    )
    return {
        "type": "TemplateProcessing",
        "single": [mark, first],
        "pair": [mark, first, mark, second],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }


@dataclass(frozen=True)
class Family:
    parts: dict
    """Of tokenizer.json."""
    settings: dict
    """tokenizer_config.json, without the template and the added tokens."""
    template: str
    first: tuple = ()
    """Special tokens at the start of the vocabulary."""
    last: dict = field(default_factory=dict)
    """Added tokens after the vocabulary, with the flags in which each differs from a special one."""
    bos: str | None = None
    """What the post-processor puts before a text."""
    ends: tuple = ()
    """The EOS tokens of generation_config.json."""
    files: dict = field(default_factory=dict)
    """Further JSON files."""
    listed: dict | None = field(default_factory=dict)
    """How added_tokens_decoder differs from tokenizer.json, by token. None where there is no such table."""

    def write(self, folder):
        """Returns the model with this tokenizer."""
        tokens, merges = _vocabulary(self.parts["decoder"] == BYTE_LEVEL)
        vocab = {token: index for index, token in enumerate(dict.fromkeys([*self.first, *tokens]))}
        ids = vocab | {token: len(vocab) + place for place, token in enumerate(self.last)}
        added = [added_token(ids[token], token) | self.last.get(token, {}) for token in (*self.first, *self.last)]
        tokenizer = {"version": "1.0", "added_tokens": added, "normalizer": None, "pre_tokenizer": None, **self.parts}
        tokenizer["model"] = {"type": "BPE", **self.parts.get("model", {}), "vocab": vocab, "merges": merges}
        if self.bos:
            leading, other = _leading(self.bos, ids[self.bos]), self.parts.get("post_processor")
            tokenizer["post_processor"] = _sequence("processors", other, leading) if other else leading
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": self.template, **self.settings}
        if self.listed is not None:
            settings["added_tokens_decoder"] = {
                token["id"]: {key: token[key] for key in token if key != "id"} | self.listed.get(token["content"], {})
                for token in added
            }
        generation = {"eos_token_id": [ids[token] for token in self.ends]}
        files = {"tokenizer": tokenizer, "tokenizer_config": settings, "generation_config": generation, **self.files}
        for name, content in files.items():
            (folder / f"{name}.json").write_text(json.dumps(content))
        config = {"bos_token_id": ids[self.bos or [*self.first, *self.last][0]]}
        return ModelFile(folder, tokenizer_metadata(folder, config, len(ids) + SPARE_ROWS), {})

    @property
    def texts(self):
        """The last one is long enough for the whole tokenizer to be compiled."""
        marks = [*self.first, *self.last, "=="]
        spelled = "a" + " b \n".join(marks) + "".join(marks) + " ".join(marks) + "<new> <other>"
        return [*AWKWARD, "", " ", spelled, "".join([*AWKWARD, spelled]).ljust(SHORT_TEXT + 1, "x")]


INSTRUCTIONS = """\
{% set rules = messages[0].content if messages[0].role == 'system' else none %}
{% for turn in messages[(0 if rules is none else 1):] %}
    {% if turn['role'] != loop.cycle('user', 'assistant') %}
        {{ raise_exception('Turn ' ~ loop.index ~ ' is out of order') }}
    {% elif loop.index is odd %}
        {% set lead = '<<SYS>>\\n%s\\n<</SYS>>\\n\\n' % rules if loop.first and rules else '' %}
        {{- bos_token ~ '[INST] ' ~ (lead ~ turn['content']).strip() ~ ' [/INST]' -}}
    {% else %}
        {{- ' {} {}'.format(turn['content'].strip(), eos_token) -}}
    {% endif %}
{% endfor %}
"""
NO_SYSTEM = """\
{%- if tools is not defined %}{% set tools = none %}{% endif %}
{%- set asked = messages | selectattr('role', 'equalto', 'user') | list %}
{%- if messages | map(attribute='role') | select('eq', 'system') | list | length %}
    {{- raise_exception('There is no system role') }}
{%- endif %}
{{- bos_token }}
{%- for turn in messages %}
    {%- if turn == asked[-1] and tools is not none %}{{ tools | tojson }}{% endif %}
    {{- '[INST] ' + turn.content + '[/INST]' if turn in asked else ' ' + turn.content | trim + eos_token }}
{%- endfor %}"""
HEADERS = """\
{%- macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\\n' * 2 }}{% endmacro %}
{%- set day = date_string | default(strftime_now('%b %Y') if strftime_now is defined else 'unknown') %}
{{- bos_token + header('system') + 'Month: ' + day + '\\n' }}
{%- if builtin_tools is defined or tools is not none %}Tools: {{ tools | tojson(indent=4) }}{% endif %}
{%- if messages[0]['role'] == 'system' %}
    {{- messages[0]['content'] | trim }}
    {%- set messages = messages[1:] %}
{%- endif %}<|eot_id|>
{%- for turn in messages if 'tool_calls' not in turn and turn.content is not mapping %}
    {{- header(turn.role) + turn.content | trim }}<|eot_id|>
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""
CHATML = """\
{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{% for turn in messages %}
{% if loop.first and turn.role != 'system' %}<|im_start|>system
You answer questions.<|im_end|>
{% endif %}
<|im_start|>{{ turn.role }}
{% if turn.role == 'assistant' %}{% generation %}{{ turn.content }}{{ eos_token }}{% endgeneration %}
{% else %}{{ turn.content }}<|im_end|>{% endif %}

{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
THINKING = """\
{%- set state = namespace(asked=-1) %}
{%- for turn in messages[::-1] %}
    {%- if turn.role != 'user' or turn.content.startswith('<tool_response>') %}{% continue %}{% endif %}
    {%- set state.asked = loop.revindex0 %}
    {%- break %}
{%- endfor %}
{%- for turn in messages %}
    {%- set words = turn.content if turn.content is string else '' %}
    {%- if loop.index0 < state.asked and turn.reasoning_content is undefined and '</think>' in words %}
        {%- set words = words.rsplit('</think>', 1)[-1].lstrip('\\n') %}
    {%- endif %}
    {%- if loop.first or loop.previtem.role != turn.role %}{{ '<|im_start|>' ~ turn.role ~ '\\n' }}{% endif %}
    {{- words ~ (turn.tool_calls | tojson if turn.tool_calls) ~ '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n' if add_generation_prompt }}
{%- if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"""
TURNS = """\
{{ bos_token }}
{%- set names = {'assistant': 'model'} -%}
{%- for turn in messages | rejectattr('role', '==', 'system') -%}
    <start_of_turn>{{ names.get(turn.role, turn.role) }}
{{ messages[0].content + '\\n\\n' if loop.first and messages[0].role == 'system' else '' }}
    {%- if turn.content is string -%}
        {{ turn.content | trim }}
    {%- elif turn.content is iterable -%}
        {{ boi_token }}
    {%- endif -%}
    <end_of_turn>{{ '\\n' }}
{%- endfor -%}
<start_of_turn>model
"""
ROLES = """\
{%- set opening %}It is {{ strftime_now('%B %Y') }}.{% endset %}
{%- if tools or documents or (controls is defined and 'citations' in controls) %}unexpected{% endif %}
{%- set given = messages if messages[0].role == 'system' else [dict(role='system', content=opening)] + messages %}
{%- for turn in given %}
    {{- ['<|start_of_role|>', turn.role, '<|end_of_role|>', turn.content, eos_token, '\\n'] | join }}
{%- endfor %}
{{- (given[-1] | tojson(false, 1, sort_keys=true)).replace('\\n', ' ').title() }}
{{- '<|start_of_role|>assistant<|end_of_role|>' }}"""

_PIECES = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
_UNMARK = _replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}
_STRIPPING = _sequence("decoders", *_UNMARK, {"type": "Strip", "content": " ", "start": 1, "stop": 0})
_DIGITS = _sequence("pretokenizers", {"type": "Digits", "individual_digits": True}, BYTE_LEVEL)
_PLAIN = {"special": False}
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}

LLAMA2 = Family(
    {
        "normalizer": _sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, _replace(" ", "▁")),
        "decoder": _STRIPPING,
        "model": _PIECES,
    },
    _LLAMA,
    INSTRUCTIONS,
    first=("<unk>", "<s>", "</s>"),
    bos="<s>",
)
LLAMA3 = Family(
    {
        "pre_tokenizer": _words(r"\p{N}{1,3}"),
        "post_processor": BYTE_LEVEL | {"add_prefix_space": True},
        "decoder": BYTE_LEVEL,
        "model": {"ignore_merges": True},
    },
    {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"},
    HEADERS,
    last={f"<|{name}|>": {} for name in ("begin_of_text", "end_of_text", "start_header_id", "end_header_id", "eot_id")},
    bos="<|begin_of_text|>",
    ends=("<|end_of_text|>", "<|eot_id|>"),
)
QWEN2 = Family(
    {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": _words(r"\p{N}"),
        "post_processor": BYTE_LEVEL | {"use_regex": False},
        "decoder": BYTE_LEVEL,
        "model": {"continuing_subword_prefix": "", "end_of_word_suffix": "", "unk_token": None},
    },
    {"tokenizer_class": "Qwen2Tokenizer", "bos_token": None, "unk_token": None, "eos_token": "<|im_end|>"}
    | {"pad_token": "<|endoftext|>", "add_bos_token": False},
    CHATML,
    last={"<|endoftext|>": {}, "<|im_start|>": {}, "<|im_end|>": {}, "<tool_call>": _PLAIN},
    ends=("<|im_end|>", "<|endoftext|>"),
)
SMOLLM2 = Family(
    {"pre_tokenizer": _DIGITS, "post_processor": None, "decoder": BYTE_LEVEL},
    {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]},
    CHATML.removeprefix("{{ bos_token }}"),
    first=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
)
FAMILIES = {
    "llama2": LLAMA2,
    "mistral": replace(
        LLAMA2,
        parts={
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
            "decoder": _STRIPPING,
            "model": _PIECES,
        },
        settings=_LLAMA | {"tokenizer_class": "LlamaTokenizer", "legacy": False},
        template=NO_SYSTEM,
        first=(*LLAMA2.first, "[INST]", "[/INST]"),
    ),
    "llama3": LLAMA3,
    "qwen2": QWEN2,
    "qwen3": replace(QWEN2, template=THINKING, last=QWEN2.last | {"<think>": _PLAIN, "</think>": _PLAIN}),
    "gemma3": Family(
        {
            "normalizer": _replace(" ", "▁"),
            "pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
            | {"invert": False},
            "decoder": _sequence("decoders", *_UNMARK),
            "model": _PIECES,
        },
        {"tokenizer_class": "GemmaTokenizer", "bos_token": "<bos>", "eos_token": "<eos>", "add_bos_token": True}
        | {"boi_token": "<start_of_image>"},
        TURNS,
        first=("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>"),
        last={"\n\n\n\n\n": _PLAIN, "▁▁▁▁▁": _PLAIN, "\t\t": _PLAIN, "<start_of_image>": {}},
        bos="<bos>",
        ends=("<eos>", "<end_of_turn>"),
    ),
    "granite": Family(
        {"pre_tokenizer": _DIGITS, "post_processor": BYTE_LEVEL, "decoder": BYTE_LEVEL},
        dict.fromkeys(("bos_token", "eos_token", "unk_token", "pad_token"), "<|end_of_text|>"),
        ROLES,
        first=("<|end_of_text|>", "<fim_prefix>"),
        last={"<|start_of_role|>": {}, "<|end_of_role|>": {}},
    ),
    "smollm2": SMOLLM2,
    "falcon3": replace(SMOLLM2, parts=SMOLLM2.parts | {"pre_tokenizer": _late_digits(individual=True)}),
    "runs of digits after bytes": replace(SMOLLM2, parts=SMOLLM2.parts | {"pre_tokenizer": _late_digits(False)}),
    # Fine-tunes, whose other files say more than their tokenizer.json, or something else.
    "flags in the config": replace(
        SMOLLM2,
        last={"<tool_call>": _PLAIN},
        listed={"<|im_end|>": {"rstrip": True, "lstrip": True}, "<tool_call>": {"special": True}},
    ),
    "tokens that are only named": replace(
        SMOLLM2,
        settings={"eos_token": "<|im_end|>", "sep_token": "<new>", "eot_token": "==", "bos_token": None}
        | {"additional_special_tokens": ["<other>", "44"]},
        template="{% for turn in messages %}{{ bos_token }}{{ turn.content + sep_token + eot_token }}{% endfor %}",
    ),
    "older files": replace(
        SMOLLM2,
        settings={"eos_token": "<|endoftext|>"},
        files={
            "special_tokens_map": {"eos_token": {"content": "<|im_end|>"}},
            "added_tokens": {"<new>": len(_vocabulary(True)[0]) + len(SMOLLM2.first)},
        },
        listed=None,
        ends=("<|endoftext|>",),
    ),
    "another bos": replace(LLAMA3, settings=LLAMA3.settings | {"bos_token": "<|start_header_id|>"}),
    "a blank line before bos": replace(LLAMA3, template="{{ '\\n' }}" + HEADERS),
    "saved while training": replace(
        LLAMA3,
        parts=LLAMA3.parts
        | {"truncation": {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}},
    ),
}
DIALOGUE = [*zip(AWKWARD[:8:2], AWKWARD[1::2], strict=True), ("Why?", "<think>\nHm.\n</think>\n\nSo."), ("And?", "")]


def our_texts(model, texts):
    """For each text its ids, and what they stream as."""
    tokenizer, found = Tokenizer(model), []
    for text in texts:
        ids, stream = tokenizer.encode_prompt(text), Detokenizer(tokenizer, starts_text=True)
        found.append([ids, "".join(stream.add([index]) for index in ids)])
    return found


def our_prompts(model, system=None):
    """The ids of each prompt of the dialogue."""
    conversation, found = Conversation(model, Tokenizer(model), system), []
    for question, answer in DIALOGUE:
        found.append(conversation.prompt(question))
        conversation.remember(question, conversation.control_tokens.split(answer))
    return found


def digests(answers):
    return " ".join(f"{zlib.crc32(json.dumps(answer).encode()):08x}" for answer in answers)
