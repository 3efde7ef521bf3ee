"""The dashboard in Chromium, which speaks HTTP/2 only with TLS."""

import pytest
from playwright.sync_api import expect

from tests.dashboard.conftest import browser  # noqa: F401
from tests.network.support import MIB, has_tls, messages_of, published

pytestmark = pytest.mark.xdist_group("browser")

PROTOCOLS = "[...new Set(performance.getEntries().map(each => each.nextHopProtocol))]"


@pytest.fixture
def page(browser):  # noqa: F811
    with browser.new_context(ignore_https_errors=True) as context:
        yield context.new_page()


def test_the_dashboard_follows_a_queue(page, broker, client, queue):
    client.publish_many(queue, ["a", "b"])
    page.goto(f"{broker.http_url}/#/queues/{queue}/")
    expect(page.locator(".tile.leased dd")).to_have_text("0")
    client.receive(queue, 2)
    expect(page.locator(".tile.leased dd")).to_have_text("2")
    assert set(page.evaluate(PROTOCOLS)) - {None, ""} == {"h2" if has_tls(broker) else "http/1.1"}


def test_many_requests_at_once_and_one_that_is_given_up(page, broker, client, queue):
    page.goto(broker.http_url)
    script = """async ([url, poll, sizes]) => {
        const post = (to, options) => fetch(to, { method: "POST", ...options });
        const polled = await post(poll, { signal: AbortSignal.timeout(200) }).catch(e => e.name);
        const replies = await Promise.all(sizes.map(n => post(url, { body: "x".repeat(n) })));
        return [polled, ...new Set(replies.map(each => each.status))];
    }"""
    sizes = [*range(300), 12 * MIB]
    arguments = [messages_of(queue), f"/v1/queues/{queue}-empty/receive?wait=1m", sizes]
    assert page.evaluate(script, arguments) == ["TimeoutError", 201]
    received = []
    while some := published(client, queue):
        received += some
    assert sorted(map(len, received)) == sizes
