"""A message that keeps failing ends in the dead-letter queue, and is redriven after a fix.

It holds up no other message meanwhile, and it carries the reason for its failure in its headers.
"""

from headrace.testing import Broker


def pay_invoices(client, currencies):
    while client.stats("invoices").depth:  # This counts messages that wait out a backoff too.
        for message in client.receive("invoices", wait=1):
            currency = message.json()["currency"]
            if currency in currencies:
                print(f"  {currency} is paid on attempt {message.attempt}")
                message.ack()
            else:
                print(f"  {currency} fails on attempt {message.attempt}")
                message.nack(f"no exchange rate for {currency}")


with Broker() as broker, broker.connect() as client:
    client.configure("invoices", max_attempts=3, backoff=0.1)
    for currency in ["EUR", "CHF", "USD"]:
        client.publish("invoices", f'{{"currency": "{currency}"}}')

    print("Three invoices arrive, one of them in a currency that the consumer does not know.")
    pay_invoices(client, currencies={"EUR", "USD"})

    [dead] = client.browse("invoices.dlq").messages
    print(f"Its attempts are spent, so {dead.body.decode()} now waits in {dead.queue}.")

    print("The consumer learns the currency, and a redrive sends the invoice back.")
    redriven = client.redrive("invoices")
    pay_invoices(client, currencies={"EUR", "USD", "CHF"})

    stats = client.stats("invoices")
    print()
    print("Published:", stats.published)
    print("Dead-lettered:", stats.dead_lettered)
    print("Reason:", dead.headers["headrace-reason"])
    print("Attempts:", dead.headers["headrace-attempts"])
    print("Last error:", dead.headers["headrace-error"])
    print("Redriven:", redriven)
    print("Acked:", stats.acked)
    print("Still dead:", stats.dead)
