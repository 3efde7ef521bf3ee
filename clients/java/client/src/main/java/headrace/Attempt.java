package headrace;

import static java.lang.System.Logger.Level.WARNING;

import headrace.internal.Backoff;
import headrace.internal.Errors;
import headrace.internal.Threads;
import java.time.Duration;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Future;
import java.util.concurrent.TimeoutException;

/** One run of a handler, on the thread that made this. It settles its message exactly once. */
final class Attempt {
  private static final System.Logger LOG = System.getLogger("headrace");
  private static final ThreadLocal<Boolean> IS_HANDLER = ThreadLocal.withInitial(() -> false);

  private final Message message;
  private final Duration timeout;
  private final Thread thread = Thread.currentThread();
  private volatile Future<?> alarm;
  private boolean hasEnded;

  Attempt(Message message, Duration timeout) {
    this.message = message;
    this.timeout = timeout;
  }

  /** A handler must never wait for other handlers, which may be waiting for it. */
  static boolean isOnThisThread() {
    return IS_HANDLER.get();
  }

  void run(Handler handler) {
    IS_HANDLER.set(true);
    startTimeout();
    message.attempt = this;
    try {
      handler.handle(message);
      // An ack in place of a call that failed would lose what the handler meant to publish.
      end(message.isSettled ? null : message.failedCall);
    } catch (Throwable failure) {
      end(failure);
    }
    alarm.cancel(false);
    Thread.interrupted(); // An interrupt is for one message only.
  }

  /**
   * Repeats an ack whose publishes did not fit, until the subscription is closed.
   *
   * <p>The work is done, so the timeout stops meanwhile, and then starts again.
   */
  void waitForRoom(HeadraceException refusal, Runnable ack) {
    LOG.log(WARNING, "the ack of {0} waits for room: {1}", message, refusal);
    alarm.cancel(false);
    HeadraceException latest = refusal;
    try {
      for (Backoff backoff = new Backoff(); message.holder.isSubscribed(); ) {
        backoff.pause();
        try {
          ack.run();
          return;
        } catch (HeadraceException e) {
          if (!Errors.isFull(e)) {
            throw e;
          }
          latest = e;
        }
      }
      throw latest;
    } finally {
      startTimeout();
    }
  }

  private void startTimeout() {
    alarm =
        Threads.alarm(
            timeout, () -> giveUp("the handler timed out after " + timeout.toMillis() + " ms"));
  }

  /** Nacks the message and interrupts the handler, unless that has ended. */
  synchronized void giveUp(String why) {
    if (!hasEnded) {
      TimeoutException failure = new TimeoutException(why);
      failure.setStackTrace(thread.getStackTrace()); // So the dead letter shows where it hung.
      end(failure);
      thread.interrupt();
    }
  }

  /** Whether this is a run of the same message, which has neither ended nor been given up. */
  synchronized boolean isAtWorkOn(Message other) {
    return !hasEnded && message.id().equals(other.id());
  }

  /** A call of {@code System.exit} never returns, and itself waits for the shutdown hooks. */
  synchronized boolean isWorthWaitingFor() {
    return !hasEnded
        && Arrays.stream(thread.getStackTrace())
            .noneMatch(frame -> frame.getClassName().equals("java.lang.Shutdown"));
  }

  private synchronized void end(Throwable failure) {
    if (hasEnded) {
      return;
    }
    hasEnded = true;
    if (failure == null) {
      message.holder.ack(message);
    } else if (Errors.isFull(failure) && !message.holder.isSubscribed()) {
      message.holder.release(List.of(message)); // Its wait for room was cut short.
    } else {
      message.holder.nack(message, failure);
      LOG.log(WARNING, "the handler failed for " + message, failure);
    }
  }
}
