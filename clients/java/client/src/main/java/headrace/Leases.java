package headrace;

import static java.lang.System.Logger.Level.WARNING;

import headrace.internal.Command;
import headrace.internal.Connection;
import headrace.internal.Deadline;
import headrace.internal.Endpoint;
import headrace.internal.Errors;
import headrace.internal.Fields;
import headrace.internal.Resp;
import headrace.internal.Route;
import headrace.internal.Threads;
import java.io.IOException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;

/**
 * One subscribed connection, and the leases that it holds. They all end with it.
 *
 * <p>One thread reads, and another does all the writing. A heartbeat renews every lease, even of
 * messages that are still on their way. It never waits for the last one's reply, because on a slow
 * link replies queue behind pushes.
 */
final class Leases {
  private static final System.Logger LOG = System.getLogger("headrace");
  private static final Duration PARTING = Duration.ofSeconds(5);

  private final Client client;
  private final String queue;
  private final Consumer<List<Message>> deliver;
  private final Connection connection;
  private final ScheduledExecutorService writer = Threads.executor("headrace-writer");
  private final Queue<Consumer<Object>> awaitingReply = new ConcurrentLinkedQueue<>();
  private final Map<Message, Deadline> held = new ConcurrentHashMap<>();
  private final List<Message> unsentAcks = new ArrayList<>();
  private final CompletableFuture<Void> ended = new CompletableFuture<>();
  private volatile boolean isSubscribed;
  private volatile long pushCount;
  private volatile Duration lease;
  private Future<?> heartbeats;

  /** Returns once the broker has accepted the subscription. */
  Leases(Client client, String queue, SubscribeOptions options, Consumer<List<Message>> deliver)
      throws IOException {
    this.client = client;
    this.queue = queue;
    this.deliver = deliver;
    this.connection = client.endpoint.openTo(queue);
    try {
      subscribe(client.endpoint, options);
    } catch (IOException | RuntimeException e) {
      end();
      throw e;
    }
  }

  private void subscribe(Endpoint endpoint, SubscribeOptions options) throws IOException {
    connection.ask(new Command(Route.ANY, "HR.HEARTBEAT", endpoint.timeout().multipliedBy(2)));
    // The first push may take longer to arrive than the lease that it would tell of.
    Fields settings = (Fields) connection.ask(Command.onQueue("HR.SETTINGS", queue));
    pace(options.lease != null ? options.lease : Duration.ofMillis(settings.number("lease_ms")));
    writer.execute(this::heartbeat);
    Command subscribe =
        Command.onQueue("HR.SUBSCRIBE", queue, "PREFETCH", options.messagesHeld(), "PACKED");
    send(
        subscribe.option("LEASE", options.lease),
        reply -> {
          check(reply);
          isSubscribed = true;
        });
    while (!isSubscribed) {
      readOne();
    }
  }

  /** Reads for as long as the connection lasts, and returns why it ended. */
  Exception read() {
    try {
      while (true) {
        readOne();
      }
    } catch (IOException | RuntimeException failure) {
      return failure;
    } finally {
      end();
    }
  }

  private void readOne() throws IOException {
    Object reply = connection.read();
    if (reply instanceof Resp.Push push) {
      accept(Message.unpack(push.packed(), client, this));
    } else if (awaitingReply.isEmpty()) {
      check(reply); // It is the broker's goodbye.
    } else {
      awaitingReply.remove().accept(reply);
    }
  }

  private void accept(List<Message> messages) {
    pace(Duration.ofMillis(messages.get(0).batch.leaseMs));
    Deadline end = Deadline.after(lease);
    messages.forEach(each -> held.put(each, end));
    pushCount++;
    deliver.accept(messages);
  }

  private void pace(Duration length) {
    if (!length.equals(lease)) {
      lease = length;
      if (heartbeats != null) {
        heartbeats.cancel(false);
      }
      long nanos = Collections.min(List.of(length, client.endpoint.timeout())).toNanos() / 3;
      heartbeats =
          writer.scheduleWithFixedDelay(this::heartbeat, nanos, nanos, TimeUnit.NANOSECONDS);
    }
  }

  private void heartbeat() {
    // A broker too old to know this command refuses it, which shows just as well that it lives.
    write(new Command(Route.ANY, "HR.RENEW", pushCount), reply -> {});
    held.keySet().removeIf(message -> message.isSettled);
    Deadline end = Deadline.after(lease);
    held.replaceAll((message, known) -> known.hasPassed() ? known : end);
    List<Message> messages = List.copyOf(held.keySet());
    if (!messages.isEmpty()) {
      Command extend = Settling.command("HR.EXTEND", messages).add("LEASE", lease);
      write(extend, reply -> lost(reply, messages).forEach(held::remove));
    }
  }

  boolean isSubscribed() {
    return isSubscribed;
  }

  /** It is false too if this process was paused for so long that the lease may have ended. */
  boolean holds(Message message) {
    Deadline end = held.get(message);
    return end != null && !end.hasPassed();
  }

  /** Acks that are made while one is being written travel together. */
  void ack(Message message) {
    if (forget(message)) {
      synchronized (unsentAcks) {
        if (unsentAcks.isEmpty()) {
          writer.execute(this::writeAcks);
        }
        unsentAcks.add(message);
      }
    }
  }

  private void writeAcks() {
    List<Message> messages;
    synchronized (unsentAcks) {
      messages = List.copyOf(unsentAcks);
      unsentAcks.clear();
    }
    write(Settling.command("HR.ACK", messages), reply -> lost(reply, messages).forEach(this::warn));
  }

  void nack(Message message, Throwable failure) {
    if (forget(message)) {
      List<Message> one = List.of(message);
      Command nack = Settling.command("HR.NACK", one).add("ERROR", Settling.describe(failure));
      send(nack, reply -> lost(reply, one));
    }
  }

  void release(List<Message> messages) {
    List<Message> mine = messages.stream().filter(each -> held.remove(each) != null).toList();
    if (!mine.isEmpty()) {
      send(Settling.command("HR.RELEASE", mine), reply -> lost(reply, mine));
    }
  }

  /** Returns whether the message is still to be settled. */
  private boolean forget(Message message) {
    boolean wasHeld = held.remove(message) != null;
    if (!wasHeld && !message.isSettled) {
      warn(message);
    }
    return wasHeld && !message.isSettled;
  }

  private void warn(Message message) {
    LOG.log(WARNING, "{0} lost its lease while it ran, and may run again", message);
  }

  /** Calls back once no more messages can arrive. Those that are held stay leased. */
  void unsubscribe(Runnable then) {
    isSubscribed = false;
    send(Command.onQueue("HR.UNSUBSCRIBE", queue), reply -> then.run());
  }

  /** Whatever is still held goes back with no attempt spent. */
  CompletableFuture<Void> close() {
    send(new Command(Route.ANY, "RESET"), reply -> connection.close());
    Future<?> impatience = Threads.alarm(PARTING, connection::close);
    return ended.thenRun(() -> impatience.cancel(false));
  }

  private void end() {
    isSubscribed = false;
    connection.close();
    writer.shutdownNow();
    held.clear();
    ended.complete(null);
  }

  private void send(Command command, Consumer<Object> onReply) {
    writer.execute(() -> write(command, onReply));
  }

  private void write(Command command, Consumer<Object> onReply) {
    awaitingReply.add(onReply);
    try {
      connection.write(command.words);
    } catch (IOException e) {
      // The connection is now closed, which the reader will find.
    }
  }

  private static List<Message> lost(Object reply, List<Message> messages) {
    if (Errors.hasCode(reply, "lease_lost")) {
      return Settling.lost((HeadraceException) reply, messages);
    }
    check(reply);
    return List.of();
  }

  /** A refusal ends the connection. */
  private static void check(Object reply) {
    if (reply instanceof HeadraceException refusal) {
      throw refusal;
    }
  }
}
