package headrace;

import static java.nio.charset.StandardCharsets.UTF_8;

import headrace.internal.Command;
import headrace.internal.Errors;
import java.time.Duration;
import java.time.Instant;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Objects;

/**
 * A message to be published. Each option returns a new one, so one may be shared or reused.
 *
 * <pre>{@code Outgoing.of("hello").key("customer-7").delay(Duration.ofMinutes(5))}</pre>
 */
public final class Outgoing {
  private static final Object[] NO_OPTIONS = {};

  private final byte[] body;
  private final Object[] options;
  private final boolean canBeDuplicate;

  private Outgoing(byte[] body, Object[] options, boolean canBeDuplicate) {
    this.body = body;
    this.options = options;
    this.canBeDuplicate = canBeDuplicate;
  }

  /** The bytes are copied, so the array may be used again. */
  public static Outgoing of(byte[] body) {
    return sharing(Objects.requireNonNull(body, "body").clone());
  }

  /** The text is sent as UTF-8. */
  public static Outgoing of(String body) {
    return sharing(body.getBytes(UTF_8));
  }

  /** For an array that cannot change before the message has been sent. */
  static Outgoing sharing(byte[] body) {
    return new Outgoing(Objects.requireNonNull(body, "body"), NO_OPTIONS, false);
  }

  /** Adds a header, or replaces the one of that name. */
  public Outgoing header(String name, String value) {
    return with(false, "HEADER", name, value);
  }

  /** Adds each of these headers. */
  public Outgoing headers(Map<String, String> headers) {
    Outgoing result = this;
    for (Map.Entry<String, String> each : headers.entrySet()) {
      result = result.header(each.getKey(), each.getValue());
    }
    return result;
  }

  /** The text by which a queue keeps order, fairness and rates. */
  public Outgoing key(String key) {
    return withName(false, "KEY", key);
  }

  /** From 0, the default, to 9, which goes first. */
  public Outgoing priority(int priority) {
    return with(false, "PRIORITY", priority);
  }

  /** It is delivered no sooner than this long after it is stored. */
  public Outgoing delay(Duration delay) {
    return with(false, "DELAY", delay);
  }

  /** It is delivered no sooner than this. A past time means now. */
  public Outgoing at(Instant time) {
    return with(false, "AT", time);
  }

  /** It is dropped if it is still waiting after this long. */
  public Outgoing ttl(Duration ttl) {
    return with(false, "TTL", ttl);
  }

  /** A repeat within the queue's {@code dedup_window} stores nothing. */
  public Outgoing dedupId(String id) {
    return withName(true, "DEDUP_ID", id);
  }

  /** Nothing is stored while a message with this value waits for its first delivery. */
  public Outgoing unique(String value) {
    return withName(true, "UNIQUE", value);
  }

  /** A name to track or cancel it by. A repeat stores nothing while it or its result is kept. */
  public Outgoing jobId(String id) {
    return withName(true, "JOB_ID", id);
  }

  /** For text that tells messages apart. UTF-8 would give all halves of characters one spelling. */
  private Outgoing withName(boolean findsDuplicates, String keyword, String name) {
    if (name != null && !UTF_8.newEncoder().canEncode(name)) {
      throw Errors.invalid("the value of " + keyword + " has half of a surrogate pair");
    }
    return with(findsDuplicates, keyword, name);
  }

  private Outgoing with(boolean findsDuplicates, String keyword, Object... values) {
    Object[] more = Arrays.copyOf(options, options.length + 1 + values.length);
    int at = options.length;
    more[at++] = keyword;
    for (Object value : values) {
      more[at++] = Objects.requireNonNull(value, () -> "the value of " + keyword + " is null");
    }
    return new Outgoing(body, more, canBeDuplicate || findsDuplicates);
  }

  boolean canBeDuplicate() {
    return canBeDuplicate;
  }

  Command addTo(Command command) {
    return command.add(body).add(options);
  }

  static Command addBatchTo(Command command, List<Outgoing> messages) {
    command.add(messages.size());
    messages.forEach(each -> command.add(each.body));
    int index = 0;
    for (Outgoing each : messages) {
      if (each.options.length > 0) {
        command.add("FOR", index).add(each.options);
      }
      index++;
    }
    return command;
  }
}
