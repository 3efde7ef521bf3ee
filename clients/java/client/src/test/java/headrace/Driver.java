package headrace;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.time.Instant;
import java.time.ZoneId;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.stream.IntStream;
import java.util.stream.Stream;

/** The Java client behind the protocol in tests/every_client/drivers.py. */
final class Driver {
  static final Gson JSON = new GsonBuilder().serializeNulls().create();
  private static final HexFormat HEX = HexFormat.of();

  private final Map<String, Message> held = new HashMap<>();
  private final List<List<Object>> runs = Collections.synchronizedList(new ArrayList<>());
  private CountDownLatch gate = new CountDownLatch(1);
  private Client client;
  private Worker worker;
  private Future<Void> working;
  private JsonObject request;

  public static void main(String[] arguments) throws Exception {
    Driver driver = new Driver();
    var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      Map<String, Object> reply = new HashMap<>();
      try {
        driver.request = JsonParser.parseString(line).getAsJsonObject();
        reply.put("result", driver.answer(driver.text("do"), driver.text("queue")));
      } catch (HeadraceException e) {
        List<String> ids = e instanceof LeaseLostException lost ? lost.ids() : List.of();
        reply = Map.of("code", e.code(), "message", e.getMessage(), "ids", ids);
      } catch (Exception e) {
        e.printStackTrace();
        Runtime.getRuntime().halt(1);
      }
      System.out.write((JSON.toJson(reply) + "\n").getBytes(UTF_8));
      System.out.flush();
    }
    Runtime.getRuntime().halt(0);
  }

  private Object answer(String action, String queue) throws Exception {
    return switch (action) {
      case "publish" -> client.publish(queue, outgoing(request.get("message")));
      case "publish_many" ->
          client.publishMany(queue, list("messages").stream().map(Driver::outgoing).toList());
      case "publish_at_once" -> publishAtOnce(queue, number("threads"), number("each"));
      case "failures_at_once" -> failuresAtOnce(queue, number("count"));
      case "publish_topic" ->
          client.publishTopic(text("routing_key"), outgoing(request.get("message")));
      case "receive" -> receive(queue).stream().map(this::hold).toList();
      case "take" -> hold(client.take(queue, text("id")));
      case "track" -> view(client.track(queue, text("id"), waitTime()));
      case "cancel" -> client.cancel(queue, text("id"));
      case "schedules" -> client.schedules(queue).stream().map(Driver::view).toList();
      case "unschedule" -> client.unschedule(queue, text("name"));
      case "stats" -> view(client.stats(queue));
      case "unbind" -> client.unbind(queue, text("pattern"));
      case "purge" -> client.purge(queue);
      case "runs" -> List.copyOf(runs);
      default -> {
        perform(action, queue);
        yield null;
      }
    };
  }

  private void perform(String action, String queue) throws Exception {
    switch (action) {
      case "connect" -> connect();
      case "settle" ->
          settle(list("receipts").stream().map(each -> held.get(each.getAsString())).toList());
      case "complete" -> complete();
      case "progress" -> held.get(text("receipt")).progress(text("text"));
      case "schedule" -> schedule(queue, text("name"), outgoing(request.get("message")));
      case "configure" -> configure(queue);
      case "bind" -> client.bind(queue, text("pattern"));
      case "work" -> work(queue);
      case "let_go" -> gate.countDown();
      case "stop" -> worker.stop();
      case "join" -> resultOf(working);
      default -> throw new IllegalArgumentException(action);
    }
  }

  private void connect() {
    gate.countDown();
    if (client != null) {
      client.close();
    }
    held.clear();
    runs.clear();
    gate = new CountDownLatch(1);
    Client.Builder builder = Client.builder().url(text("url"));
    if (request.has("timeout_ms")) {
      builder.timeout(duration("timeout_ms"));
    }
    if (request.has("retry_for_ms")) {
      builder.retryFor(duration("retry_for_ms"));
    }
    client = builder.connect();
  }

  private List<List<String>> publishAtOnce(String queue, int threads, int each) throws Exception {
    List<Future<List<String>>> sending = new ArrayList<>();
    for (int thread = 0; thread < threads; thread++) {
      String prefix = thread + "-";
      var ids = IntStream.range(0, each).mapToObj(n -> client.publish(queue, prefix + n).id());
      sending.add(start(ids::toList));
    }
    List<List<String>> ids = new ArrayList<>();
    for (Future<List<String>> some : sending) {
      ids.add(resultOf(some));
    }
    return ids;
  }

  private List<String> failuresAtOnce(String queue, int count) throws Exception {
    var calls = Stream.generate(() -> start(() -> client.publish(queue, "x"))).limit(count);
    List<String> failures = new ArrayList<>();
    for (Future<Published> call : calls.toList()) {
      try {
        resultOf(call);
      } catch (HeadraceException e) {
        failures.add(e.code() + ": " + e.getMessage());
      }
    }
    return failures;
  }

  private List<Message> receive(String queue) {
    ReceiveOptions options = new ReceiveOptions();
    options = request.has("lease_ms") ? options.lease(duration("lease_ms")) : options;
    options = request.has("consecutive") ? options.consecutive() : options;
    return client.receive(queue, request.has("max") ? number("max") : 1, waitTime(), options);
  }

  private void settle(List<Message> messages) {
    Requeue requeue = request.has("back") ? new Requeue().toBack() : new Requeue();
    requeue = request.has("delay_ms") ? requeue.after(duration("delay_ms")) : requeue;
    switch (text("how") + (messages.size() == 1 ? "" : " many")) {
      case "ack" -> messages.get(0).ack();
      case "ack many" -> client.ack(messages);
      case "nack" -> messages.get(0).nack(text("error"), requeue);
      case "nack many" -> client.nack(messages, text("error"), requeue);
      case "release" -> messages.get(0).release(requeue);
      case "release many" -> client.release(messages, requeue);
      case "reject" -> messages.get(0).reject(text("reason"));
      case "reject many" -> client.reject(messages, text("reason"));
      case "extend" -> messages.get(0).extend(duration("lease_ms"));
      case "extend many" -> client.extend(messages, duration("lease_ms"));
      default -> throw new IllegalArgumentException(text("how"));
    }
  }

  private void complete() {
    Completion completion = new Completion().result(HEX.parseHex(text("result")));
    for (JsonElement each : list("publish")) {
      var pair = each.getAsJsonArray();
      completion = completion.publish(pair.get(0).getAsString(), outgoing(pair.get(1)));
    }
    held.get(text("receipt")).ack(completion);
  }

  private void schedule(String queue, String name, Outgoing message) {
    if (request.has("cron")) {
      client.schedule(queue, name, message, text("cron"), ZoneId.of(text("timezone")));
    } else {
      client.schedule(queue, name, message, duration("every_ms"));
    }
  }

  private void configure(String queue) {
    Map<String, Object> changes = new HashMap<>();
    changes.put("lease", duration("lease_ms"));
    changes.put("key_concurrency", number("key_concurrency"));
    changes.put("fair", request.get("fair").getAsBoolean());
    changes.put("copy_to", list("copy_to").stream().map(JsonElement::getAsString).toList());
    changes.put("max_depth", JSON.fromJson(request.get("max_depth"), Long.class));
    client.configure(queue, changes);
  }

  private void work(String queue) {
    var options =
        new SubscribeOptions().concurrency(number("concurrency")).prefetch(number("prefetch"));
    options = request.has("lease_ms") ? options.lease(duration("lease_ms")) : options;
    options = request.has("timeout_ms") ? options.timeout(duration("timeout_ms")) : options;
    Worker made = new Worker(client).handler(queue, options, this::handle);
    worker = made;
    working =
        start(
            () -> {
              made.run();
              return null;
            });
  }

  private void handle(Message message) throws InterruptedException {
    String text = message.text();
    runs.add(List.of(text.substring(0, Math.min(20, text.length())), message.attempt()));
    switch (message.headers().getOrDefault("do", "")) {
      case "fail" -> throw new IllegalStateException("no stock");
      case "reject" -> message.reject("never");
      case "stop" -> worker.stop();
      case "hold" -> gate.await();
      case "chain" -> message.ack(new Completion().publish(text, Outgoing.of("next")));
      case "try_chain" -> {
        try {
          message.ack(new Completion().publish(text, Outgoing.of("next")));
        } catch (HeadraceException e) {
          // This handler returns as if all were well.
        }
      }
      default -> {}
    }
  }

  private static Outgoing outgoing(JsonElement given) {
    byte[] buffer = HEX.parseHex(given.getAsJsonObject().get("body").getAsString());
    Outgoing message = Outgoing.of(buffer);
    Arrays.fill(buffer, (byte) 0); // A program may use its buffer again at once.
    for (Map.Entry<String, JsonElement> option : given.getAsJsonObject().entrySet()) {
      message = with(message, option.getKey(), option.getValue());
    }
    return message;
  }

  private static Outgoing with(Outgoing message, String option, JsonElement value) {
    return switch (option) {
      case "headers" -> {
        Map<String, String> headers = new HashMap<>();
        value.getAsJsonObject().asMap().forEach((k, v) -> headers.put(k, v.getAsString()));
        yield message.headers(headers);
      }
      case "key" -> message.key(value.getAsString());
      case "priority" -> message.priority(value.getAsInt());
      case "delay_ms" -> message.delay(Duration.ofMillis(value.getAsLong()));
      case "at_ms" -> message.at(Instant.ofEpochMilli(value.getAsLong()));
      case "ttl_ms" -> message.ttl(Duration.ofMillis(value.getAsLong()));
      case "dedup_id" -> message.dedupId(value.getAsString());
      case "unique" -> message.unique(value.getAsString());
      case "job_id" -> message.jobId(value.getAsString());
      default -> message;
    };
  }

  private Map<String, Object> hold(Message message) {
    held.put(message.receipt(), message);
    return view(message);
  }

  static Map<String, Object> view(Message message) {
    Map<String, Object> view = new HashMap<>();
    view.put("id", message.id());
    view.put("receipt", message.receipt());
    view.put("queue", message.queue());
    view.put("body", HEX.formatHex(message.body()));
    view.put("key", message.key().orElse(null));
    view.put("headers", message.headers());
    view.put("priority", message.priority());
    view.put("attempt", message.attempt());
    view.put("deliveries", message.deliveries());
    view.put("deferrals", message.deferrals());
    view.put("redrives", message.redrives());
    view.put("published_at_ms", message.publishedAt().toEpochMilli());
    view.put("due_at_ms", message.dueAt().map(Instant::toEpochMilli).orElse(null));
    view.put("expires_at_ms", message.expiresAt().map(Instant::toEpochMilli).orElse(null));
    return view;
  }

  private static Map<String, Object> view(Tracked tracked) {
    Map<String, Object> view = new HashMap<>();
    view.put("id", tracked.id());
    view.put("state", tracked.state().name().toLowerCase(Locale.ROOT));
    view.put("attempt", tracked.attempt());
    view.put("progress", tracked.progress().orElse(null));
    view.put("reason", tracked.reason().orElse(null));
    view.put("result", tracked.result().map(HEX::formatHex).orElse(null));
    return view;
  }

  private static List<Object> view(Schedule schedule) {
    return Arrays.asList(
        schedule.name(),
        schedule.cron().orElse(null),
        schedule.timezone().orElse(null),
        schedule.every().map(Duration::toMillis).orElse(null));
  }

  private static List<Long> view(Stats now) {
    return List.of(
        now.ready(), now.leased(), now.delayed(), now.dead(), now.published(), now.acked());
  }

  private static <T> Future<T> start(Callable<T> work) {
    FutureTask<T> task = new FutureTask<>(work);
    new Thread(task).start();
    return task;
  }

  private static <T> T resultOf(Future<T> task) throws Exception {
    try {
      return task.get();
    } catch (ExecutionException e) {
      throw e.getCause() instanceof Exception cause ? cause : e;
    }
  }

  private String text(String name) {
    return request.has(name) ? request.get(name).getAsString() : null;
  }

  private int number(String name) {
    return request.get(name).getAsInt();
  }

  private Duration duration(String name) {
    return Duration.ofMillis(request.get(name).getAsLong());
  }

  private Duration waitTime() {
    return request.has("wait_ms") ? duration("wait_ms") : Duration.ZERO;
  }

  private List<JsonElement> list(String name) {
    return request.getAsJsonArray(name).asList();
  }
}
