"""Chat templates that use what published ones do, for tests and as seeds of the fuzzer."""

import json
from collections.abc import Iterator

CALL = {"function": {"name": "add", "arguments": {"b": 1.5, "a": [1, None, True, "é'\"\n"]}}}
CONVERSATIONS = [
    [{"role": "user", "content": "Hi"}],
    [
        {"role": "system", "content": "  Be brief.\n"},
        {"role": "user", "content": "Ça va? 你好 {{ 1 }}"},
        {"role": "assistant", "content": "<think>\nhm\n</think>\n\nOui.\u00a0"},
        {"role": "user", "content": "", "name": "Ann"},
    ],
    [
        {"role": "user", "content": "Add them."},
        {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
        {"role": "tool", "content": "2.5"},
        {"role": "tool", "content": "3"},
    ],
]

TEMPLATES = {
    "one line": (
        "{% for m in messages %}{% if loop.first and m['role'] != 'system' %}"
        "{{ '<|system|>\nHelp.\n' }}{% endif %}{{'<|' + m['role'] + '|>\\n' + m['content'] | trim}}"
        "{{ eos_token if not loop.last }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    ),
    "headers and a date": """{{- bos_token }}
{%- if not tools is defined %}{% set tools = none %}{% endif %}
{%- if date is not defined %}
    {%- set date = strftime_now("%%") if strftime_now is defined else "some day" %}
{%- endif %}
{#- The system message goes first. #}
{%- if messages[0].role == 'system' %}
    {%- set intro, messages = messages[0].content|trim, messages[1:] %}
{%- endif %}
[{{ date }}] {{ intro | default('No rules.') }}
{% if tools is not none %}Tools!{% endif %}
{% for message in messages %}
  {% if 'tool_calls' in message %}
    {% for call in message.tool_calls | map(attribute='function') %}
  {{ call.name }}({% for k, v in call.arguments | items %}{{ k }}={{ v }}, {% endfor %})
{{ call | tojson(indent=2) }}
    {% endfor %}
  {% elif message.content is mapping or message.content is iterable %}
{{ message.role | upper }}: {{ message.content | tojson }}
  {% endif %}
{% endfor %}
""",
    "reasoning": """
{%- set state = namespace(searching=true, last_question=messages|length - 1) %}
{%- for message in messages[::-1] %}
    {%- set at = (messages|length - 1) - loop.index0 %}
    {%- if state.searching and message.role == "user" and not(message.content.startswith('<r>')) %}
        {%- set state.searching = false %}{% set state.last_question = at %}
    {%- endif %}
{%- endfor %}
{%- for message in messages %}
    {%- set text = message.content %}
    {%- if '</think>' in text %}
        {%- set thought = text.split('</think>')[0].rstrip('\\n').split('<think>')[-1].lstrip() %}
        {%- set text = text.split('</think>')[-1].lstrip('\\n') %}
    {%- endif %}
    {%- if loop.index0 < state.last_question and thought %}({{ thought }}){% endif %}
    {%- if loop.first or messages[loop.index0 - 1].role != message.role %}<{{ message.role }}>
    {% endif %}
    {%- generation %}{{ text }}{% endgeneration %}
{%- endfor %}
{%- if enable_thinking is defined and enable_thinking is false %}no{% endif %}""",
    "alternating": """
{%- macro turn(role, text, end=eos_token) -%}
  <{{ 'model' if role == 'assistant' else role }}>{{ text }}{{ end }}
{%- endmacro %}
{%- set spoken = messages | rejectattr("role", "in", ["system", "tool"]) | list %}
{%- for message in spoken %}
  {%- if (message.role == 'user') != (loop.index0 % 2 == 0) %}
    {{- raise_exception('Roles must alternate') }}
  {%- endif %}
  {{- turn(message.role, message.get('name', 'anon') ~ ': ' ~ message.content, end='|') }}
{%- endfor %}
{{ messages | selectattr("role", "equalto", "system") | map(attribute="content") | join("\\n") }}
{{ messages }}""",
}


def seeds() -> Iterator[bytes]:
    for template in TEMPLATES.values():
        yield template.encode()
        for messages in CONVERSATIONS:
            yield template.encode() + b"\0" + json.dumps(messages).encode()
