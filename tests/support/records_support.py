"""What the tests of the records share."""

from encoders_support import BYTES, encoder_of, tokenizer_of

from oneshape import DataError
from oneshape.encoders.carried import CarriedColumns

PAIRS = {"name": "preference"}
THINKER = tokenizer_of(
    "bytes",
    chat_template="{% for d in documents or [] %}[{{ d.title }}|{{ d.text }}]\n{% endfor %}"
    "{% for m in messages %}{{ m.role }}:\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}",
)

_ENCODERS = {}


def checked(record, tokenizer=BYTES, collator=None, **source):
    """The draft of a record, once it has passed the rule for what is left over."""
    if (key := (id(tokenizer), repr(collator), repr(source))) not in _ENCODERS:
        _ENCODERS[key] = encoder_of(tokenizer, collator, **source)
    encoder = _ENCODERS[key]
    carried = CarriedColumns(encoder.needs, encoder.source)
    (result,) = encoder.encode([carried.content(record)], "data.jsonl")
    if isinstance(result, DataError):
        raise result
    (draft,) = result if isinstance(result, list) else [result]
    return carried.check(record, draft)
