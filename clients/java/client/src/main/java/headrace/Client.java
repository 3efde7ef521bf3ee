package headrace;

import headrace.internal.Command;
import headrace.internal.Deadline;
import headrace.internal.Endpoint;
import headrace.internal.Errors;
import headrace.internal.Fields;
import headrace.internal.Pool;
import headrace.internal.Route;
import headrace.internal.Threads;
import java.time.Duration;
import java.time.ZoneId;
import java.time.ZoneOffset;
import java.util.AbstractList;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.UnaryOperator;
import javax.net.ssl.SSLContext;

/**
 * A client of one broker or of a cluster. It is thread-safe, and one is enough for a process.
 *
 * <p>Each call returns once its effect is on disk. One that meets an outage is retried, and takes
 * effect once, except that the messages of a lost reply stay leased until their leases run out. A
 * refusal is a {@link HeadraceException}. A call whose thread is interrupted throws {@link
 * java.io.UncheckedIOException}, and may or may not have taken effect.
 */
public final class Client implements AutoCloseable {
  private static final int SCHEDULES_PER_PAGE = 1000;

  final Endpoint endpoint;
  private final Pool pool;
  private final Set<Subscription> subscriptions = ConcurrentHashMap.newKeySet();

  private Client(Endpoint endpoint) {
    this.endpoint = endpoint;
    this.pool = new Pool(endpoint);
  }

  /** Connects to {@code HEADRACE_URL}, or else to the default address. */
  public static Client connect() {
    return builder().connect();
  }

  /** Connects to a URL like {@code headrace://KEY@host:7379}. */
  public static Client connect(String url) {
    return builder().url(url).connect();
  }

  /** For a client with settings of its own. */
  public static Builder builder() {
    return new Builder();
  }

  /** A client's settings. */
  public static final class Builder {
    private String url;
    private String key;
    private String label;
    private SSLContext tls;
    private Duration timeout = Endpoint.DEFAULT_TIMEOUT;
    private Duration retryFor = Duration.ofSeconds(30);

    private Builder() {}

    /** It may have a key, several brokers and TLS files. By default it is {@code HEADRACE_URL}. */
    public Builder url(String url) {
      this.url = url;
      return this;
    }

    /** By default it is the URL's, or else {@code HEADRACE_KEY}. */
    public Builder key(String key) {
      this.key = key;
      return this;
    }

    /** The client's name in the broker's list of consumers. */
    public Builder label(String label) {
      this.label = label;
      return this;
    }

    /** For a {@code headraces://} URL, in place of the files that it may name. */
    public Builder tls(SSLContext context) {
      this.tls = context;
      return this;
    }

    /** How long a broker may be silent before its connection is given up: 10 s by default. */
    public Builder timeout(Duration timeout) {
      this.timeout = timeout;
      return this;
    }

    /** How long a call is retried while the broker is away: 30 s by default. */
    public Builder retryFor(Duration retryFor) {
      this.retryFor = retryFor;
      return this;
    }

    /** A client that connects at its first use, so the broker need not be up yet. */
    public Client build() {
      return new Client(new Endpoint(url, key, label, tls, timeout, retryFor));
    }

    /** A client that is connected. This throws at once if no broker answers. */
    public Client connect() {
      Client client = build();
      client.pool.connect();
      return client;
    }
  }

  // Publishing

  /** Stores text, as UTF-8. */
  public Published publish(String queue, String body) {
    return publish(queue, Outgoing.of(body));
  }

  /** Stores bytes. */
  public Published publish(String queue, byte[] body) {
    return publish(queue, Outgoing.sharing(body));
  }

  /** Stores a message that has options. */
  public Published publish(String queue, Outgoing message) {
    Command command = message.addTo(Command.onQueue("HR.PUBLISH", queue)).once();
    if (message.canBeDuplicate()) {
      return publishAndReport(command).get(0);
    }
    return new Published(Fields.decode(pool.run(command)), false);
  }

  /** Stores all of these messages, or none. The results are in the same order. */
  public List<Published> publishMany(String queue, List<Outgoing> messages) {
    Command command =
        Outgoing.addBatchTo(Command.onQueue("HR.PUBLISH_MANY", queue), messages).once();
    if (messages.stream().anyMatch(Outgoing::canBeDuplicate)) {
      return publishAndReport(command);
    }
    return published((List<?>) pool.run(command), Set.of());
  }

  private List<Published> publishAndReport(Command command) {
    Fields report = (Fields) pool.run(command.add("REPORT"));
    return published(report.list("ids"), Set.copyOf(report.list("duplicates")));
  }

  /** It is a view of the reply, since most callers never read a batch's ids. */
  private static List<Published> published(List<?> ids, Set<?> duplicates) {
    return new AbstractList<>() {
      @Override
      public Published get(int index) {
        return new Published(Fields.decode(ids.get(index)), duplicates.contains((long) index));
      }

      @Override
      public int size() {
        return ids.size();
      }
    };
  }

  /** Stores a copy in each queue that is bound to the routing key, and gives its id in each. */
  public Map<String, String> publishTopic(String routingKey, Outgoing message) {
    Command command = message.addTo(new Command(Route.ANY, "HR.PUBLISH_TOPIC", routingKey));
    Map<String, String> ids = new LinkedHashMap<>();
    ((Fields) pool.run(command.once()))
        .values()
        .forEach((queue, id) -> ids.put(queue, Fields.decode(id)));
    return Collections.unmodifiableMap(ids);
  }

  // Consuming

  /** Leases up to so many messages. It returns as soon as there are any, or after the wait. */
  public List<Message> receive(String queue, int maxMessages, Duration wait) {
    return receive(queue, maxMessages, wait, new ReceiveOptions());
  }

  /** The same, with options. */
  public List<Message> receive(
      String queue, int maxMessages, Duration wait, ReceiveOptions options) {
    Deadline deadline = Deadline.after(wait);
    Command command =
        options.addTo(Command.onQueue("HR.RECEIVE", queue, "MAX", maxMessages, "PACKED"));
    do {
      if (pool.run(command.pollUntil(deadline)) instanceof byte[] packed) {
        return Message.unpack(packed, this, null);
      }
    } while (!deadline.hasPassed());
    return List.of();
  }

  /** Leases one waiting message, out of turn. The code is {@code not_found} if there is none. */
  public Message take(String queue, String id) {
    byte[] packed = (byte[]) pool.run(Command.onQueue("HR.TAKE", queue, id, "PACKED"));
    return Message.unpack(packed, this, null).get(0);
  }

  /** Runs a handler for one message at a time. */
  public Subscription subscribe(String queue, Handler handler) {
    return subscribe(queue, new SubscribeOptions(), handler);
  }

  /** Runs a handler for each message. This returns once the broker has accepted it. */
  public Subscription subscribe(String queue, SubscribeOptions options, Handler handler) {
    pool.checkOpen();
    var subscription =
        new Subscription(this, queue, options, Objects.requireNonNull(handler, "handler"));
    subscription.start();
    subscriptions.add(subscription);
    subscription.done().whenComplete((result, failure) -> subscriptions.remove(subscription));
    return subscription;
  }

  // Settling

  /** Does {@link Message#ack()} for many messages, in one request. */
  public void ack(Collection<Message> messages) {
    settle("HR.ACK", messages, UnaryOperator.identity());
  }

  /** Does {@link Message#nack(String, Requeue)} for many messages. */
  public void nack(Collection<Message> messages, String error, Requeue requeue) {
    String text = Settling.shortened(error);
    settle("HR.NACK", messages, command -> requeue.addTo(command.add("ERROR", text)));
  }

  /** Does {@link Message#release(Requeue)} for many messages. */
  public void release(Collection<Message> messages, Requeue requeue) {
    settle("HR.RELEASE", messages, requeue::addTo);
  }

  /** Does {@link Message#reject} for many messages. */
  public void reject(Collection<Message> messages, String reason) {
    settle("HR.REJECT", messages, command -> command.add("REASON", Settling.shortened(reason)));
  }

  /** Does {@link Message#extend} for many messages. */
  public void extend(Collection<Message> messages, Duration lease) {
    if (!messages.isEmpty()) {
      underLease(Settling.command("HR.EXTEND", messages).add("LEASE", lease), messages);
    }
  }

  void settle(String name, Collection<Message> messages, UnaryOperator<Command> addOptions) {
    if (messages.isEmpty()) {
      return;
    }
    try {
      underLease(addOptions.apply(Settling.command(name, messages)).once(), messages);
    } catch (RuntimeException e) {
      messages.forEach(each -> each.failedCall = name.equals("HR.ACK") ? null : e);
      throw e;
    }
    messages.forEach(each -> each.isSettled = true);
  }

  void underLease(Command command, Collection<Message> messages) {
    try {
      pool.run(command);
    } catch (HeadraceException e) {
      if (!Errors.hasCode(e, "lease_lost")) {
        throw e;
      }
      throw new LeaseLostException(Settling.lost(e, messages).stream().map(Message::id).toList());
    }
  }

  // Following a message

  /** Where a message is, by its id or its job id. This waits while it is waiting or running. */
  public Tracked track(String queue, String id, Duration wait) {
    Deadline deadline = Deadline.after(wait);
    Command command = Command.onQueue("HR.TRACK", queue, id);
    while (true) {
      Tracked tracked = Tracked.of((Fields) pool.run(command.pollUntil(deadline)));
      Tracked.State state = tracked.state();
      if (deadline.hasPassed()
          || !(state == Tracked.State.WAITING || state == Tracked.State.RUNNING)) {
        return tracked;
      }
    }
  }

  /** Drops a message if it is still waiting, and says whether it was. */
  public boolean cancel(String queue, String id) {
    return number(Command.onQueue("HR.CANCEL", queue, id).once()) != 0;
  }

  // Schedules

  /** Publishes a message by a cron line. It replaces the queue's schedule of that name. */
  public Schedule schedule(String queue, String name, Outgoing message, String cron, ZoneId zone) {
    String zoneName = zone.equals(ZoneOffset.UTC) ? "UTC" : zone.getId();
    Command command = message.addTo(Command.onQueue("HR.SCHEDULE", queue, name));
    return Schedule.of(pool.run(command.add("CRON", cron, "TIMEZONE", zoneName)));
  }

  /** Publishes a message at an interval. It replaces the queue's schedule of that name. */
  public Schedule schedule(String queue, String name, Outgoing message, Duration every) {
    Command command = message.addTo(Command.onQueue("HR.SCHEDULE", queue, name));
    return Schedule.of(pool.run(command.add("EVERY", every)));
  }

  /** The queue's schedules, by name. */
  public List<Schedule> schedules(String queue) {
    List<Schedule> found = new ArrayList<>();
    List<?> page;
    do {
      String after = found.isEmpty() ? "" : found.get(found.size() - 1).name();
      Command command = Command.onQueue("HR.SCHEDULES", queue, "AFTER", after);
      page = (List<?>) pool.run(command.add("LIMIT", SCHEDULES_PER_PAGE));
      page.forEach(each -> found.add(Schedule.of(each)));
    } while (page.size() == SCHEDULES_PER_PAGE);
    return Collections.unmodifiableList(found);
  }

  /** Removes a schedule, and says whether it was there. What it has published stays. */
  public boolean unschedule(String queue, String name) {
    return number(Command.onQueue("HR.UNSCHEDULE", queue, name).once()) != 0;
  }

  // Queues

  /**
   * Changes the settings that are named, as in {@code Map.of("key_concurrency", 1)}.
   *
   * <p>A value is a number, a boolean, a {@link Duration}, a list of queues, or text like {@code
   * "5/s"}. A bare number for a duration is seconds. Null or the text {@code "default"} restores a
   * setting, and {@code "none"} removes one.
   */
  public void configure(String queue, Map<String, ?> changes) {
    Command command = Command.onQueue("HR.CONFIGURE", queue);
    changes.forEach(
        (name, value) -> {
          if (value instanceof Collection<?> queues) {
            (queues.isEmpty() ? List.of("") : queues).forEach(each -> command.add(name, each));
          } else {
            command.add(name, value == null ? "default" : value);
          }
        });
    pool.run(command);
  }

  /** A queue that does not exist yet counts as empty. */
  public Stats stats(String queue) {
    return Stats.of((Fields) pool.run(Command.onQueue("HR.STATS", queue)));
  }

  /** Copies matching topic messages to the queue. A * is one word, and a # any number. */
  public void bind(String queue, String pattern) {
    pool.run(Command.onQueue("HR.BIND", queue, pattern));
  }

  /** Undoes {@link #bind}, and says whether it was bound. */
  public boolean unbind(String queue, String pattern) {
    return number(Command.onQueue("HR.UNBIND", queue, pattern).once()) != 0;
  }

  /** Drops every message that Spark has not claimed, and says how many there were. */
  public long purge(String queue) {
    return number(Command.onQueue("HR.PURGE", queue).once());
  }

  private long number(Command command) {
    return (Long) pool.run(command);
  }

  /**
   * Closes its subscriptions first, whose running handlers may still use it. A call that is still
   * waiting for news then throws {@link IllegalStateException}.
   */
  @Override
  public void close() {
    List<Subscription> open = List.copyOf(subscriptions);
    open.forEach(Subscription::beginClosing);
    if (Attempt.isOnThisThread()) {
      Threads.start("headrace-closing", false, this::close);
    } else {
      open.forEach(Subscription::close);
      pool.close();
    }
  }

  @Override
  public String toString() {
    return "Client of " + endpoint;
  }
}
