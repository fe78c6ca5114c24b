import tracemalloc

import jinja2
import pytest

from tokenmill.checkpoint import metered
from tokenmill.checkpoint.metered import MeteredEnvironment


def repeated(step, start):
    return (
        f"{{% set ns = namespace(x={start}) %}}{{% for _ in range(n.bit_length() * 2) %}}"
        f"{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


LOOPING = [
    "{% for i in range([n, 99999] | min) %}{% for j in range([n, 99999] | min) %}{% endfor %}{% endfor %}",
    "{% macro f(k) %}{{ f(k - 1) ~ f(k - 1) if k }}{% endmacro %}{{ f(n.bit_length() * 2) }}",
]
GROWING = [
    "{{ 'ab' * n }}",
    "{{ [0] * n }}",
    "{{ 7 ** n }}",
    "{{ 'a' | center(n) }}",
    "{{ ['a'] | map('center', n) | list }}",
    "{% for _ in 'a' %}{{ 'a'.ljust(n) }}{% endfor %}",
    "{{ 'a\nb' | indent(width=n) }}",
    "{{ 'a\tb'.expandtabs(n) }}",
    "{{ [1] | batch(n, 0) | list }}",
    "{{ [1] | tojson(indent=n) }}",
    "{{ '%*s' % (n, 'a') }}",
    "{{ ('%' ~ n ~ 's') | format('a') }}",
    "{{ '{:>{}}'.format('a', n) }}",
    "{{ ('{:.' ~ n ~ 'f}').format(0.5) }}",
    "{{ text | replace('a', text) }}",
    "{{ text.join(text) }}",
    "{% set all %}{% for _ in text %}{{ text }}{% endfor %}{% endset %}{{ all | length }}",
    "{% macro f(s, k) %}{{ f(s ~ s, k - 1) if k else s }}{% endmacro %}{{ f('a', n.bit_length() * 2) }}",
    repeated("ns.x ~ ns.x", "'a'"),
    repeated("ns.x + ns.x", "['a']"),
    repeated("[ns.x, ns.x]", "'a'"),
    repeated("ns.x * ns.x", "3"),
]


@pytest.mark.parametrize("source", LOOPING + GROWING)
def test_a_runaway_row_is_stopped_and_the_next_is_rendered_as_ever(source, monkeypatch):
    monkeypatch.setattr(metered, "MAX_CHARS", 2**18)
    monkeypatch.setattr(metered, "MAX_CPU_SECONDS", 0.05 if source in LOOPING else 60)
    template = MeteredEnvironment().from_string(source)
    tracemalloc.start()
    try:
        with pytest.raises(jinja2.exceptions.SecurityError, match="runs for" if source in LOOPING else "too l"):
            template.render(n=10**9, text="a" * 20_000)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert template.render(n=3, text="aa") == jinja2.Template(source).render(n=3, text="aa")


def test_numbers_in_ordinary_text_are_not_taken_for_widths():
    source = "{{ 'at:1700000000 {}'.format(n) }} {{ '%d is 99999999999' % n }}"
    assert MeteredEnvironment().from_string(source).render(n=10**12) == jinja2.Template(source).render(n=10**12)
