"""What the tests of the records share."""

from encoders_support import BYTES, encode, tokenizer_of

import oneshape
from oneshape.config import SourceConfig
from oneshape.encoders.carried import CarriedColumns

PAIRS = {"name": "preference"}
THINKER = tokenizer_of(
    "bytes",
    chat_template="{% for d in documents or [] %}[{{ d.title }}|{{ d.text }}]\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}:\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}",
)


def checked(record, tokenizer=BYTES, collator=None, **source):
    """The draft of a record, once it has passed the rule for what is left over."""
    family = {"name": "causal_lm", "length": 64} | (collator or {})
    needs = oneshape.collators.get(family.pop("name"), **family).needs
    carried = CarriedColumns(needs, SourceConfig(path="data.jsonl", **source))
    return carried.check(record, encode(carried.content(record), tokenizer, collator, **source))
