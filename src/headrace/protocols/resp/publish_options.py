"""Reading the options of a message, or of a batch, from a command's arguments."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.core.steps import Steps
from headrace.errors import TooLarge
from headrace.protocols.resp.call import Call
from headrace.wire.options import PUBLISH_OPTIONS, Count, Field, PublishOptions

_Reader = Callable[[Call], Any] | None  # Of a keyword's value, if it takes one.
_Found = dict[str, Any]

_OPTIONS_BY_KEYWORD = {name.upper(): option for name, option in PUBLISH_OPTIONS.items()}


def _usage_of(option: Field) -> str:
    kind = option.kind
    value = f"{kind.low}-{kind.high}" if isinstance(kind, Count) else kind.placeholder
    return f"[{option.name.upper()} {value}]"


KEYWORDS = (*_OPTIONS_BY_KEYWORD, "HEADER")
OPTIONS = " ".join([*map(_usage_of, PUBLISH_OPTIONS.values()), "[HEADER name value]..."])
BATCH = "count body... [option]... [FOR index option...]..."


def read_options(
    call: Call, until: bytes | None = None, **others: _Reader
) -> tuple[PublishOptions, _Found]:
    """`others` are the command's own keywords, which may stand among the options."""
    options, found = PublishOptions(), {}
    for keyword in call.options(*KEYWORDS, *others, until=until):
        if keyword in others:
            found[keyword] = read(call) if (read := others[keyword]) else True
        else:
            read_option(call, keyword, options)
    return options, found


def read_batch(call: Call, *flags: str) -> Steps[tuple[list[bytes], list[PublishOptions], _Found]]:
    """`flags` are the command's own keywords, which take no value."""
    bodies = call.blobs(call.number("the count"))
    if not call.more:
        return bodies, [], {}
    shared, found = read_options(call, b"FOR", **dict.fromkeys(flags))
    if not call.more and shared == PublishOptions():  # Bodies alone are stored faster.
        return bodies, [], found
    _check_multiplied(call, shared, len(bodies))
    options, current = [shared] * len(bodies), shared
    for keyword in call.options("FOR", *KEYWORDS, *flags):
        if keyword == "FOR":
            index = call.number("the index", 0, len(bodies) - 1)
            if options[index] is shared:
                options[index] = replace(shared, headers=dict(shared.headers))
            current = options[index]
        elif keyword in flags:
            found[keyword] = True
        else:
            read_option(call, keyword, current)
        yield 3
    return bodies, options, found


def read_option(call: Call, keyword: str, options: PublishOptions) -> None:
    if option := _OPTIONS_BY_KEYWORD.get(keyword):
        setattr(options, option.attribute, option.kind.parse(call.text(option.name), option.name))
    else:
        name = call.text("a header's name")
        options.headers[name] = call.text("a header's value")


def _check_multiplied(call: Call, shared: PublishOptions, count: int) -> None:
    """Options that are sent once are stored, or sent to another broker, with each message."""
    names = filter(None, (shared.dedup_id, shared.unique, shared.job_id))
    texts = [shared.key or "", *names, *shared.headers, *shared.headers.values()]
    size_bytes = count * sum(4 + len(text.encode()) for text in texts)
    if size_bytes > (limit := call.session.limits.max_request):
        raise TooLarge(
            f"the shared options of {count:,} messages come to {size_bytes:,} bytes, over the "
            f"limit of {limit:,} (max_request); send fewer messages at a time"
        )
