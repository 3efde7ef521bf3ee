"""Reading the options of messages that are being published."""

from dataclasses import replace

from headrace.core.index.run import MAX_PRIORITY
from headrace.core.rules.publishing import PublishOptions
from headrace.core.settings import positive_duration
from headrace.core.steps import Steps
from headrace.errors import TooLarge
from headrace.protocols.resp.call import Call

BATCH = "count body... [option]... [FOR index option...]..."
OPTIONS = "[KEY key] [PRIORITY 0-9] [DELAY time] [TTL time] [DEDUP_ID id] [HEADER name value]..."
_OPTION_KEYWORDS = ("KEY", "PRIORITY", "DELAY", "TTL", "DEDUP_ID", "HEADER")


def read_batch(call: Call) -> Steps[tuple[list[bytes], list[PublishOptions]]]:
    bodies = call.blobs(call.number("the count"))
    options: list[PublishOptions] = []
    if call.more:
        shared = current = read_options(call, until=b"FOR")
        _check_multiplied(call, shared, len(bodies))
        options = [shared] * len(bodies)
        for keyword in call.options("FOR", *_OPTION_KEYWORDS):
            if keyword == "FOR":
                index = call.number("the index", 0, len(bodies) - 1)
                if options[index] is shared:
                    options[index] = replace(shared, headers=dict(shared.headers))
                current = options[index]
            else:
                _read_option(call, keyword, current)
            yield 3
    return bodies, options


def read_options(call: Call, until: bytes | None = None) -> PublishOptions:
    options, keywords = PublishOptions(), call.options(*_OPTION_KEYWORDS)
    while call.more and not (until and call.next_is(until)):
        _read_option(call, next(keywords), options)
    return options


def _check_multiplied(call: Call, shared: PublishOptions, count: int) -> None:
    """Options that are sent once are stored with each message."""
    texts = [shared.key or "", *shared.headers, *shared.headers.values()]
    size_bytes = count * sum(4 + len(text.encode()) for text in texts)
    if size_bytes > (limit := call.session.limits.max_request):
        raise TooLarge(
            f"the shared key and headers of {count:,} messages come to {size_bytes:,} bytes, over "
            f"the limit of {limit:,} (max_request); send fewer messages at a time"
        )


def _read_option(call: Call, keyword: str, options: PublishOptions) -> None:
    match keyword:
        case "KEY":
            options.key = call.text()
        case "PRIORITY":
            options.priority = call.number("priority", 0, MAX_PRIORITY)
        case "DELAY":
            options.delay_ms = call.duration()
        case "TTL":
            options.ttl_ms = positive_duration(call.text())
        case "DEDUP_ID":
            options.dedup_id = call.text()
        case _:
            name = call.text()
            options.headers[name] = call.text()
