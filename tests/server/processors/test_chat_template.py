"""Chat templates, compared with Jinja as transformers sets it up."""

import itertools
import json
import random
import time

import jinja2.ext
import jinja2.nodes
import jinja2.sandbox
import pytest

from tests.support.chat_templates import CONVERSATIONS, TEMPLATES
from tests.support.generation_driver import ask


class GenerationTag(jinja2.ext.Extension):
    tags = {"generation"}

    def parse(self, parser):
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def raise_exception(message):
    raise jinja2.TemplateError(message)


JINJA = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
)
JINJA.filters["tojson"] = lambda x, ensure_ascii=False, **rest: json.dumps(
    x, ensure_ascii=ensure_ascii, **rest
)
JINJA.globals |= {"raise_exception": raise_exception, "strftime_now": time.strftime}
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True, "tools": None}


def render(template, messages=CONVERSATIONS[0], **options):
    return ask([{"template": template, "messages": messages, **options}])[0]


def assert_alike(templates, messages=CONVERSATIONS[1]):
    """Each gives Jinja's text, or fails if Jinja does. Returns how many gave text."""
    replies = ask({"template": template, "messages": messages} for template in templates)
    wrong = []
    for template, reply in zip(templates, replies, strict=True):
        try:
            expected = JINJA.from_string(template).render(messages=messages, **VARIABLES)
        except (jinja2.TemplateError, SyntaxError, TypeError, ValueError, ArithmeticError):
            expected = None
        if reply.get("text") != expected:
            wrong.append((template, reply, expected))
    assert wrong == []
    return sum("text" in reply for reply in replies)


def printed(expressions):
    return ["{{ " + line + " }}" for line in expressions.strip().splitlines()]


@pytest.mark.parametrize("messages", CONVERSATIONS)
def test_templates_in_the_styles_of_published_ones(messages):
    assert assert_alike(list(TEMPLATES.values()), messages) == len(TEMPLATES)


EXPRESSIONS = r"""
none, true, False, nothing, [nothing], (), (1,), {'a': {'b': [1, (2, 3)]}, 4: none}
1.0, 0.1, 1e16, 1e15, 1.5e-5, 0.0001, 1_000, 1/3, -0.0, 2e400
["it's", 'a"b', 'a"\'', '\n\t\\\x00\x7f\xa0é\u200b\U0001F600\q\101']
'a' "b" 'c' ~ 1 ~ none ~ nothing ~ [1]
1 + 2 * 3 - 4 // 3, 7 % -3, -7 // 2, -7.5 % 2, 7.5 // 2, 2 * 3 ~ 4, -2|string, true + true
'ab' * 2, 2 * [1], [1] + [2], (1,) + (2,), 'a' * -1
1 < 2 < 3, 1 < 3 < 2, 'a' <= 'b', [1, 2] > [1], 1 == 1.0, (1,) == [1], {1: 2, 3: 4} == {3: 4, 1: 2}
nothing == nothing, nothing == none, nothing != '', not nothing, not 1 == 2
'é' in 'café', 1 not in [1], 'a' in {'a': 1}, 1 in nothing, '' in ''
0 or 'x', 1 and [], '' or none, 1 if 0, 1 if 0 else 2 if 0 else 3, 0 and nothing.x
'héllo'[1], 'héllo'[-1], 'a'[3], [1][-2], [[1, 2]].0.1, none.x, 5['x'], {'a': 1}.b
messages[0]['content'], messages[-1].name, messages.x, bos_token
' \u00a0a b\x1f\n'.strip(), 'xxaéx'.strip('xé'), ' a '.lstrip(), ' a '.rstrip(), 'xx'.strip('x')
' a  b c '.split(), ' a  b c '.split(none, 1), 'a,,b,'.split(','), 'a,b,c'.split(',', maxsplit=1)
'abc'.startswith('ab'), 'abc'.endswith(('x', 'bc')), 'éab'.find('b'), 'a'.find('b')
'aaa'.replace('a', 'bb', 2), 'aé'.replace('', '-'), ''.replace('', '-'), 'aaa'.replace('aa', '')
'Éa ßx'.upper(), 'ÉA'.lower(), "they're OK-ish".title(), 'éA b'.capitalize(), '-'.join(['a', 'b'])
{'a': none}.get('a', 1), {}.get('a'), {}.get('a', 2), {'a': 1}.items()|list, {1: 2}.values()|list
none|trim, nothing|trim, 'xax'|trim('x'), 12|replace(1, 3), "they're (ok)-ish"|title, [1]|safe ~ ''
'é😀'|length, nothing|length, {1: 2}|count, 'éa'|list, {'k': 1}|list, 'éa'|reverse
[]|first, [1, 2]|last, 'éa'|first, {'k': 1}|first, [1, 2]|reverse|list, nothing|items|list
nothing|default('x'), none|default('x'), ''|d('x', true), nothing|default
'12'|int, '1.9'|int, 'x'|int(7), -1.9|int, none|int, '2.5'|float, 3|float
[1, 'a', none]|join(', '), messages|join('/', attribute='role'), 'abc'|join('.')
['b', 'A', 'a']|sort, [2, 3, 1]|sort(reverse=true), {'b': 1, 'A': 2}|dictsort
messages|sort(attribute='role')|map(attribute='content')|list, ['a', 'A', 1, 1.0]|unique|list
[' a ']|map('trim')|list, ['ab']|map('replace', 'a', 'c')|list, none|map('trim')|list
messages|map(attribute='name', default='?')|list, [{'a': {'b': [5]}}]|map(attribute='a.b.0')|list
[0, 1, 2, 3]|select|list, [1, 2, 3]|reject('odd')|list, [1, 2, 3]|select('>', 1)|list
messages|selectattr('name')|list, messages|selectattr('name', 'undefined')|list|length
'true' if []|select else 'false'
'a\nb\n\nc\n'|indent(2), 'a\n\nb'|indent('>', true, true)
{'z': [1, 2.5, none, true], 'é': '"\\\n\x01\x7f😀', 1: {}, none: ()}|tojson
{'z': [1, []], 'a': {'b': 'é😀'}}|tojson(indent=2, sort_keys=true, ensure_ascii=true)
{'a': [1, 2]}|tojson(separators=(',', ':')), [1]|tojson(indent=0)
6 is divisibleby 3, 1 is eq(1), 1 is not in [1], none is sameas none, 0 is sameas false
[2, 1, 3]|min, ['a', 'B', 'b']|max, ['a', 'B']|min(true), []|max, messages|max(attribute='role')
'<é{}|{}>'.format('a', [1]), '{1}{0}{x}'.format(none, 2.0, x='y'), '{{{}}}{{}}'.format(1)
range(3)|list, range(1, 7, 2)|list, range(3, 0, -1)|list, range(0)|list, dict(a=1)
namespace({'a': 1}, b=2).a, namespace(a=1), strftime_now('%%x')
"""

FAULTS = """
nothing.x
nothing[0]
nothing + 1
'a' + 1
'a' + none
1 < 'a'
1 in 'a'
1 in 2
1 / 0
1 % 0
-'a'
none.strip()
'a'.split('')
'a'.startswith(1)
[1][::0]
'{'.format(1)
'a}'.format(1)
5|length
nothing|tojson
[1, 'a']|sort
'a'|trim(1, 2)
range(1, 2, 0)
raise_exception('no')
1 +
(1
[1 2]
'open
a ? b
f(a=1, 2)
"""


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_expressions():
    templates = printed(EXPRESSIONS)
    assert assert_alike(templates) == len(templates)


def test_what_fails_in_jinja_fails():
    blocks = ["{% if 1 %}", "{% endif %}", "{% break %}", "{# a", "{{ 1", "{% set a, b = [1] %}"]
    blocks += ["{% set a = {} %}{% set a.b = 1 %}", "{% for x in none %}{% endfor %}"]
    blocks += ["{% macro m(a) %}{% endmacro %}{{ m(" + given + ") }}" for given in ("1, 2", "b=1")]
    assert assert_alike(printed(FAULTS) + blocks) == 0


def test_every_test_of_a_type_on_every_type():
    tests = "defined undefined none boolean true false integer float number string mapping"
    values = "nothing none true false 0 1.5 'a' [] (1,) {} namespace() []|select"
    names = [*tests.split(), "iterable", "sequence"]
    lines = [", ".join(f"{value} is {name}" for name in names) for value in values.split()]
    assert assert_alike(printed("\n".join(lines))) == len(lines)


def test_slices():
    bounds = ["", "-9", "-2", "0", "1", "9"]
    lines = [
        ", ".join(f"{value}[{start}:{stop}:{step}]" for step in ("", "2", "-1", "-3"))
        for value, start, stop in itertools.product(["'aéc😀e'", "[1, 2, 3]"], bounds, bounds)
    ]
    assert assert_alike(printed("\n".join(lines))) == len(lines)


STATEMENTS = [
    "{% set a = 1 %}{% for i in [1, 2] %}{{ a }}{% set a = a + i %}{{ a }}{% endfor %}{{ a }}",
    "{% if 1 %}{% set a = 2 %}{% endif %}{{ a }}{% if 0 %}a{% elif 0 %}b{% else %}c{% endif %}",
    "{% for i in 'abc' if i != 'b' %}{{ [loop.index, loop.revindex0, loop.length, loop.last] }}"
    "{{ loop.previtem }}-{{ loop.nextitem }}{% endfor %}{{ i }}",
    "{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 4 %}{% break %}{% endif %}"
    "{% for j in [7] %}{{ i }}{{ loop.index }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for i in nothing %}a{% else %}b{% endfor %}{% for i in [1] %}c{% else %}d{% endfor %}",
    "{% for i in [1] %}{% break %}{% else %}e{% endfor %}",
    "{% for (k, v) in {'a': 1, 'b': 2}.items() %}{{ k }}{{ v }}{% endfor %}",
    "{% set text %} a{{ 1 }}{% set inner = 1 %}{% endset %}{{ text|trim }}{{ inner }}",
    "{% macro f(n, by=n) %}{{ by }}{{ f(n - 1) if n }}{{ top }}{{ i }}{% endmacro %}"
    "{% set top = '.' %}{% for i in [1] %}{{ f(2, by=7)|length }}{{ f(1) }}{% endfor %}",
    "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + [m.role] %}"
    "{% endfor %}{{ ns.all }}{{ {'a': {'b': 1}}}}",
    "a\r\n{% if 1 %}\r\nb\r{{ 'c\r\n' }}{% endif %}\r\n\r\n",
]


def test_statements():
    assert assert_alike(STATEMENTS) == len(STATEMENTS)


def test_white_space_around_tags():
    dice = random.Random(0)

    def tag():
        left, right = dice.choice(["", "", "-", "+"]), dice.choice(["", "", "-", "+"])
        return dice.choice(
            [
                f"{{%{left} set a = 1 {right}%}}",
                f"{{#{left} note {right}#}}",
                f"{{{{{left} 1 {right.strip('+')}}}}}",
            ]
        )

    def text():
        return "".join(dice.choices([" ", "\t", "\n", "\n", "x", "\u00a0"], k=dice.randrange(4)))

    templates = [text() + "".join(tag() + text() for _ in range(3)) for _ in range(500)]
    assert assert_alike(templates) == len(templates)


def test_all_that_is_lacking_is_named_with_its_line():
    template = (
        "{{ a|wordwrap }}\n{% if a is escaped %}{{ a.zfill(2) ** 2 }}{% endif %}\n"
        "{% filter upper %}{{ lipsum() }}{% endfilter %}{% include 'x' %}"
    )
    error = render(template)["error"]
    assert error.startswith("UNIMPLEMENTED")
    for name, line in {"wordwrap": 1, "escaped": 2, "zfill": 2, "**": 2, "lipsum": 3}.items():
        assert f'"{name}" (line {line})' in error
    assert 'tag "filter"' in error
    assert 'tag "include"' in error
    assert "endfilter" not in error


@pytest.mark.parametrize(
    "lacking", ["a|from_json", "a is escaped", "a.append(1)", "lipsum()", "2 ** 2", "range(*a)"]
)
def test_what_is_lacking_fails_only_the_conversations_that_reach_it(lacking):
    template = "a\n{% if messages[0].role == 'tool' %}{{ " + lacking + " }}{% endif %}b"
    assert assert_alike([template]) == 1
    error = render(template, [{"role": "tool", "content": ""}])["error"]
    assert "onnxd lacks" in error
    assert "(line 2)" in error


def test_an_exception_gives_its_message_and_line():
    error = render("\n\n{{ raise_exception('Roles must alternate') }}")["error"]
    assert error.startswith("INVALID_ARGUMENT")
    assert "line 3" in error
    assert "Roles must alternate" in error


def test_messages_are_put_in_the_form_that_templates_expect():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}]
    expected = [{"role": "system", "content": "a\nb"}, {"role": "assistant", "content": ""}]
    assert render("{{ messages }}", messages) == {"text": str(expected)}
    assert render("{{ messages[0].role == 'developer' }}", messages) == {"text": "True"}


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "one message or more"),
        ({"role": "user"}, "an array"),
        (["Hi"], "messages[0]: expected an object"),
        ([{"content": "Hi"}], "role"),
        ([{"role": "user"}], "content"),
        ([{"role": "user", "content": 5}], "content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
    ],
)
def test_malformed_messages_are_refused(messages, words):
    assert words in render("", messages)["error"]


GROWING = (
    "{% set n = namespace(a=START) %}{% for i in range(TIMES) %}{% set n.a = NEXT %}{% endfor %}"
)


def growing(start, step, times):
    return GROWING.replace("START", start).replace("NEXT", step).replace("TIMES", str(times))


@pytest.mark.parametrize(
    ("template", "options", "words"),
    [
        ("{% set r = range(2000) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", {},
         "1000000 steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", {}, "deep"),
        (growing("[]", "[n.a]", 5000) + "{{ n.a }}", {}, "deep"),
        (growing("1", "n", 1) + "{{ n }}", {}, "deep"),
        ("{{ " + "(" * 5000 + ")" * 5000 + " }}", {}, "nested too deeply"),
        ("{% if 1 %}" * 5000, {}, "nested too deeply"),
        ("{{ 1" + " + 1" * 5000 + " }}", {}, "deep"),
        (growing("'a'", "n.a + n.a", 60), {}, "--max-text-bytes"),
        ("{{ 'a' * 101 }}", {"max_bytes": 100}, "100 bytes that --max-text-bytes"),
        (growing("[1]", "n.a + n.a", 60), {"memory_budget": 8 << 20}, "RESOURCE_EXHAUSTED"),
        (growing("2", "n.a * n.a", 9), {}, "64 bits"),
        ("a", {"late": True}, "DEADLINE_EXCEEDED"),
        ("a" * 300_000, {}, "the limit is"),
    ],
    ids=itertools.count(),
)  # fmt: skip
def test_limits(template, options, words):
    assert words in render(template, **options)["error"]


def test_a_long_conversation_is_within_the_limits():
    turns = [{"role": role, "content": "word " * 50} for role in ("user", "assistant")]
    assert assert_alike([TEMPLATES["reasoning"], TEMPLATES["one line"]], turns * 1500) == 2
