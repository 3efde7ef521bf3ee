// Usage: node grpc_js_client.cjs SCENARIO PROTO_FILE ADDRESS QUEUE [CA_FILE]
// Plays one scenario with grpc-js, and prints what it saw as JSON.

const { randomBytes } = require("node:crypto");
const { once } = require("node:events");
const { readFileSync } = require("node:fs");
const { promisify } = require("node:util");
const grpc = require("@grpc/grpc-js");
const { loadSync } = require("@grpc/proto-loader");

const [scenario, proto, address, queue, ca] = process.argv.slice(2);
const { Broker } = grpc.loadPackageDefinition(loadSync(proto)).broker;

function connect(options = {}) {
  const credentials = ca
    ? grpc.credentials.createSsl(readFileSync(ca))
    : grpc.credentials.createInsecure();
  const client = new Broker(address, credentials, {
    "grpc.enable_http_proxy": 0,
    "grpc.max_receive_message_length": -1,
    ...options,
  });
  return {
    publish: (payload, to = queue) => promisify(client.publish).call(client, { queue: to, payload }),
    subscribe(prefetchLimit, callOptions = {}) {
      const call = client.subscribe(callOptions);
      call.write({ subscribe: { queue, prefetchLimit } });
      return call;
    },
  };
}

async function take(call, count) {
  const payloads = [];
  for await (const { message } of call) {
    call.write({ ack: { messageId: message.id } });
    if (payloads.push(message.payload) === count) call.end();
  }
  return payloads;
}

async function echo(client, payload) {
  await client.publish(payload);
  const [received] = await take(client.subscribe(1), 1);
  return received.equals(payload);
}

async function statusAfter(act, callOptions) {
  const client = connect();
  await client.publish(Buffer.from("a"));
  const call = client.subscribe(1, callOptions?.());
  const failure = once(call, "error");
  call.on("data", () => act(call));
  const [error] = await failure;
  const [again] = await take(client.subscribe(1), 1);
  return [grpc.status[error.code], again.toString()];
}

const scenarios = {
  large: () => echo(connect(), randomBytes(12 * 2 ** 20)),

  gzip: () =>
    echo(
      connect({ "grpc.default_compression_algorithm": grpc.compressionAlgorithms.gzip }),
      Buffer.alloc(5 * 2 ** 20, "text "),
    ),

  deadline: () =>
    statusAfter(
      () => {},
      () => ({ deadline: Date.now() + 1000 }),
    ),

  cancel: () => statusAfter((call) => call.cancel()),

  async many() {
    const client = connect();
    const calls = Array.from({ length: 5000 }, () => client.publish(Buffer.from("a")));
    return new Set((await Promise.all(calls)).map((reply) => reply.messageId)).size;
  },

  async unread() {
    const client = connect();
    for (let n = 0; n < 200; n++) await client.publish(Buffer.alloc(2 ** 18, n));
    const call = client.subscribe(200);
    await once(call, "readable");
    for (let n = 0; n < 200; n++) await client.publish(Buffer.from("a"), `${queue}-other`);
    return (await take(call, 200)).map((payload) => payload.at(-1));
  },
};

scenarios[scenario]().then((result) => {
  process.stdout.write(JSON.stringify(result), () => process.exit());
});
