"""Renders a chat template as transformers does, with jinja2 alone and with a date that stands still."""

import copy
import datetime
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from oneshape.core.errors import ConfigError, DataError
from oneshape.records.cells import to_json
from oneshape.records.conversation import Message

PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)
"""A format that needs no token but EOS."""

RESERVED = ("messages", "tools", "add_generation_prompt")
_BRACKETS = "oneshape_generation_brackets"
_OF_DICTS, _OF_LOOPS = frozenset(dir(dict)), frozenset(("first", "last", "index", "index0"))


class Template:
    """A chat template with its variables, such as `bos_token`."""

    def __init__(self, source: str, variables: dict[str, Any], today: datetime.date) -> None:
        self._compiled, self.has_generation_tags = _compile(source)
        self.bos_token = str(variables.get("bos_token") or "")
        self._words = frozenset(re.findall(r"\w+", source))
        self._variables = {**variables, "strftime_now": lambda form: today.strftime(form)}
        self.source, self.documents = source, variables.get("documents")
        self._has_tool_role = bool(re.search("[\"']tool[\"']", source))

    def with_documents(self, documents: Any) -> "Template":
        """The same for a record that brings documents."""
        other = copy.copy(self)
        other.documents = documents
        return other

    def holds_reply(self, messages: list[Message]) -> bool:
        """Whether one of these is a reply that the template gets under an answer's `tool_responses`, as Gemma 4's do.

        A template that also knows the role `tool` takes only text from that, so it gets an object in the other way.
        """
        return "tool_responses" in self._words and any(
            each["role"] == "tool" and ("response" in each or not self._has_tool_role) for each in messages
        )

    def mentions(self, word: str) -> bool:
        """Whether the template's source has this word."""
        return word in self._words

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        *,
        prompt: bool = False,
        brackets: tuple[str, str] = ("", ""),
    ) -> str:
        """The chat's text; with `prompt`, followed by an answer's opening. `brackets` enclose generation blocks."""
        given = {
            "messages": _with_replies_inside(messages) if self.holds_reply(messages) else messages,
            "tools": tools or None,
            "documents": self.documents,
            "add_generation_prompt": prompt,
            _BRACKETS: brackets,
        }
        try:
            return self._compiled.render(self._variables | given)
        except Exception as error:  # A template is a program, and can fail in any of Python's ways.
            raise DataError(
                f"the chat template refuses this chat: {str(error).rstrip('.')}. "
                "Correct the record, or set tokenizer.chat_template."
            ) from None


def _with_replies_inside(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        if message["role"] != "tool" or not (result and "tool_calls" in result[-1]):
            result.append(message)
            continue
        calls, replies = result[-1]["tool_calls"], result[-1].get("tool_responses", [])
        name = message.get("name") or calls[min(len(replies), len(calls) - 1)]["function"]["name"]
        reply = {"name": name, "response": message.get("response", message["content"])}
        result[-1] = result[-1] | {"tool_responses": [*replies, reply]}
    return result


class _Generation(Extension):
    """The `{% generation %}` block, with which a template says what the assistant writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_enclose", [nodes.ContextReference()]), [], [], body, lineno=line)

    def _enclose(self, context: Context, caller: Callable[[], str]) -> str:
        before, after = context[_BRACKETS]
        return before + caller() + after


class _Sandbox(ImmutableSandboxedEnvironment):
    """jinja2's sandbox, which spends most of a render on deciding the same few things again."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # The verdict depends on the object's type alone.
        if (verdict := self._verdicts.get((type(obj), attr))) is None:
            verdict = self._verdicts[type(obj), attr] = super().is_safe_attribute(obj, attr, value)
        return verdict

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _OF_DICTS:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _OF_LOOPS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _Namespace(Namespace):
    """Templates are other people's code, and a stored `__html__` or the like would run outside the sandbox."""

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(_public(name), value)


def _namespace(*args: Any, **values: Any) -> Namespace:
    return _Namespace({_public(name): value for name, value in dict(*args, **values).items()})


def _public(name: str) -> str:
    if str(name).startswith("_"):
        raise SecurityError(f"a namespace may not hold {name!r}")
    return name


class _Dict:
    """What templates use of `dict`, without handing them the class."""

    def __call__(self, /, *args: Any, **values: Any) -> dict[Any, Any]:
        return dict(*args, **values)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return to_json(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(16)
def _compile(source: str) -> tuple[jinja2.Template, bool]:
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, "jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, namespace=_namespace, dict=_Dict())
    try:
        tree = environment.parse(source)
        tagged = any(node.name == "_enclose" for node in tree.find_all(nodes.ExtensionAttribute))
        compiled = environment.from_string(tree)
    except jinja2.TemplateSyntaxError as error:
        raise ConfigError(f"tokenizer.chat_template: line {error.lineno} is not valid Jinja: {error.message}") from None
    # Every render copies the globals, which takes several times as long from jinja2's chain of mappings.
    compiled.globals = dict(compiled.globals)
    return compiled, tagged
