package headrace.internal;

import headrace.HeadraceException;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;

/** The tries at one request, and when to give up. */
public final class Attempts {
  private final Endpoint endpoint;
  private final Backoff backoff = new Backoff();
  private Long firstSentNanos; // Of a try that may have taken effect.
  private Deadline giveUpAt;

  public Attempts(Endpoint endpoint) {
    this.endpoint = endpoint;
  }

  /**
   * For a request that waited its turn behind others which then gave up. Otherwise each batch of
   * waiting requests would sit out a {@code retryFor} of its own.
   */
  void countWait(long calledNanos) {
    giveUpAt = new Deadline(calledNanos + endpoint.retryFor.toNanos());
    if (System.nanoTime() - giveUpAt.nanos() > endpoint.timeout().toNanos()) {
      String problem = "the broker at %s did not serve the calls ahead, so this one was never sent";
      throw new HeadraceException("unavailable", problem.formatted(endpoint), null);
    }
  }

  /** The words of the next try, which the caller sends at once. */
  List<byte[]> request(Command command, String producer, long sequence, long maxBytes) {
    long now = System.nanoTime();
    List<byte[]> words = new ArrayList<>(command.words.size() + 4);
    if (command.isOnce) {
      long ageMs = firstSentNanos == null ? 0 : (now - firstSentNanos) / 1_000_000 + 1;
      Stream.of("HR.ONCE", producer, sequence, ageMs).map(Command::word).forEach(words::add);
    }
    words.addAll(command.words);
    if (command.pollEnd != null) {
      command.patience = endpoint.routing.shorten(command.pollEnd.left());
      words.addAll(List.of(Command.word("WAIT"), Command.word(command.patience)));
    }
    long size = RequestWriter.sizeOf(words);
    if (size > maxBytes) {
      String problem =
          "a request of %,d bytes is over the broker's limit of %,d (max_request); "
              + "send fewer or smaller messages at a time";
      throw new HeadraceException("too_large", problem.formatted(size, maxBytes), null);
    }
    if (command.isOnce && firstSentNanos == null) {
      firstSentNanos = now;
    }
    return words;
  }

  /** Whether a try may have taken effect. */
  boolean isInDoubt() {
    return firstSentNanos != null;
  }

  /** Waits until the next try is due, or throws if there is to be none. */
  public void pauseAfter(Exception failure) {
    if (Errors.hasCode(failure, "shutting_down")) {
      firstSentNanos = null; // The broker looked, and no earlier try had taken effect.
    }
    if (giveUpAt == null) {
      giveUpAt = Deadline.after(endpoint.retryFor);
    }
    boolean mayPass =
        isInDoubt() || failure instanceof IOException || Errors.isUnavailable(failure);
    if (mayPass && !giveUpAt.hasPassed()) {
      backoff.pause(giveUpAt.left());
    } else if (isInDoubt()) { // Even if a retry was turned away at the door, the first try got in.
      String problem =
          "the broker at %s did not answer (%s); the request may or may not have taken effect"
              .formatted(endpoint, Endpoint.causeOf(failure));
      throw new HeadraceException("outcome_unknown", problem, failure);
    } else {
      throw failure instanceof IOException e ? endpoint.unreachable(e) : (RuntimeException) failure;
    }
  }
}
