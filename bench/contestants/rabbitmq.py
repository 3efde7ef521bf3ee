"""A RabbitMQ quorum queue, by pika. It syncs before it confirms a publish. Acks get no reply."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pika

from bench.processes import HOST, PATH, free_port, running, scratch_folder

PERSISTENT = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)
DEBIANS_SERVER = Path("/usr/lib/rabbitmq/bin/rabbitmq-server")  # Its wrapper changes the user.


@contextmanager
def start():
    port, epmd_port = free_port(), free_port()
    server = shutil.which("rabbitmq-server", path=PATH)
    with (
        scratch_folder() as folder,
        running("epmd", "-address", HOST, "-port", epmd_port, port=epmd_port),
    ):
        (folder / "rabbitmq.conf").write_text(f"listeners.tcp.default = {HOST}:{port}\n")
        variables = {
            "HOME": folder,
            "ERL_EPMD_PORT": epmd_port,
            "RABBITMQ_NODENAME": "bench@localhost",
            "RABBITMQ_DIST_PORT": free_port(),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel inet_dist_use_interface {127,0,0,1}",
            "RABBITMQ_CONFIG_FILE": folder / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": folder / "plugins",
            "RABBITMQ_MNESIA_BASE": folder / "data",
            "RABBITMQ_LOG_BASE": folder,
        }
        command = DEBIANS_SERVER if server == "/usr/sbin/rabbitmq-server" else server
        with running(command, port=port, **variables):
            yield RabbitMQ(pika.ConnectionParameters(HOST, port, heartbeat=0))


class RabbitMQ:
    def __init__(self, parameters):
        self._parameters = parameters
        with pika.BlockingConnection(parameters) as connection:
            arguments = {"x-queue-type": "quorum"}
            connection.channel().queue_declare("q", durable=True, arguments=arguments)

    def publish(self, batches):
        """By callbacks, since the blocking channel waits for each confirm on its own."""
        batches, unconfirmed, sent = iter(batches), set(), 0

        def send_next(channel):
            nonlocal sent
            bodies = next(batches, [])
            for body in bodies:
                channel.basic_publish("", "q", body, PERSISTENT)
            unconfirmed.update(range(sent + 1, (sent := sent + len(bodies)) + 1))
            if not bodies:
                connection.close()

        def begin(channel):
            def confirmed(frame):
                assert isinstance(frame.method, pika.spec.Basic.Ack)
                last = frame.method.delivery_tag
                first = min(unconfirmed) if frame.method.multiple else last
                unconfirmed.difference_update(range(first, last + 1))
                if not unconfirmed:
                    send_next(channel)

            channel.confirm_delivery(confirmed, lambda _: send_next(channel))

        connection = pika.SelectConnection(
            self._parameters,
            on_open_callback=lambda _: connection.channel(on_open_callback=begin),
            on_close_callback=lambda *_: connection.ioloop.stop(),
        )
        connection.ioloop.start()

    def drain(self, count, batch):
        return self._consume(count, 2 * batch, batch)

    def work(self, count, prefetch):
        return self._consume(count, prefetch, prefetch // 2)

    def _consume(self, count, prefetch, acked_together):
        bodies = []

        def note(channel, delivery, _, body):
            bodies.append(body)
            if len(bodies) % acked_together == 0 or len(bodies) == count:
                channel.basic_ack(delivery.delivery_tag, multiple=True)
            if len(bodies) == count:
                channel.stop_consuming()

        with pika.BlockingConnection(self._parameters) as connection:
            channel = connection.channel()
            channel.basic_qos(prefetch_count=prefetch)
            channel.basic_consume("q", note)
            channel.start_consuming()
        return bodies

    def left(self):
        with pika.BlockingConnection(self._parameters) as connection:
            return connection.channel().queue_declare("q", passive=True).method.message_count
