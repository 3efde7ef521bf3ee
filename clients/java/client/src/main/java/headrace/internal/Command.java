package headrace.internal;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.function.IntFunction;

/** One request to a broker, and how it may be retried. */
public final class Command {
  private static final Duration LONGEST_POLL = Duration.ofSeconds(10);

  public final List<byte[]> words = new ArrayList<>();
  final Route route;
  boolean isOnce;
  Duration patience = Duration.ZERO;
  Deadline pollEnd;
  IntFunction<byte[]> buffers = byte[]::new;

  /** Its words are as for {@link #add}. */
  public Command(Route route, Object... words) {
    this.route = route;
    add(words);
  }

  /** A command whose first argument is its queue. */
  public static Command onQueue(String name, String queue, Object... more) {
    return new Command(Route.ofQueue(Objects.requireNonNull(queue, "queue")), name, queue)
        .add(more);
  }

  /** Bytes go as they are, a duration in milliseconds, and anything else as its text. */
  public Command add(Object... more) {
    for (Object each : more) {
      words.add(word(each));
    }
    return this;
  }

  /** Adds the keyword and the value, unless the value is null. */
  public Command option(String keyword, Object value) {
    return value == null ? this : add(keyword, value);
  }

  /** Repeating it would repeat its effect, so the broker must remember it. */
  public Command once() {
    isOnce = true;
    return this;
  }

  /** The broker may take this much longer than usual to answer. */
  public Command taking(Duration longer) {
    patience = longer;
    return this;
  }

  /** A reply that is one string is read into the array that this gives, which may be longer. */
  public Command into(IntFunction<byte[]> buffers) {
    this.buffers = buffers;
    return this;
  }

  /** It waits for news. It may be answered before a far deadline, so that a dead link is seen. */
  public Command pollUntil(Deadline deadline) {
    Duration left = deadline.left();
    patience = left.compareTo(LONGEST_POLL) < 0 ? left : LONGEST_POLL;
    pollEnd = patience.isZero() ? null : Deadline.after(patience);
    return this;
  }

  static byte[] word(Object value) {
    if (value instanceof byte[] bytes) {
      return bytes;
    }
    if (value instanceof Duration duration) {
      return word(checked(duration).plusNanos(999_999).toMillis() + "ms");
    }
    return Objects.requireNonNull(value, "an argument is null").toString().getBytes(UTF_8);
  }

  /** The duration, if a broker could take it. */
  public static Duration checked(Duration duration) {
    if (duration.isNegative() || duration.toDays() > 36_500) {
      throw Errors.invalid("a duration must be from 0 to 100 years, not " + duration);
    }
    return duration;
  }
}
