package headrace;

import static java.lang.System.Logger.Level.ERROR;
import static java.lang.System.Logger.Level.WARNING;

import headrace.internal.Attempts;
import headrace.internal.Backoff;
import headrace.internal.Deadline;
import headrace.internal.Errors;
import headrace.internal.Threads;
import java.io.IOException;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.HashSet;
import java.util.Iterator;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;

/**
 * Messages pushed to a handler, on threads of its own. It keeps the program running.
 *
 * <p>It renews the lease of each message that it holds, and subscribes again after any outage.
 * Messages that it held are then delivered again.
 */
public final class Subscription implements AutoCloseable {
  private static final System.Logger LOG = System.getLogger("headrace");
  private static final long CHECK_MS = 20;

  private final Client client;
  private final String queue;
  private final SubscribeOptions options;
  private final Handler handler;
  private final CompletableFuture<Void> done = new CompletableFuture<>();

  // The lock guards these.
  private final Object lock = new Object();
  private final Deque<Message> waiting = new ArrayDeque<>();
  private final Set<Attempt> running = new HashSet<>();
  private Leases leases;
  private boolean isClosing;
  private Throwable failure;

  Subscription(Client client, String queue, SubscribeOptions options, Handler handler) {
    this.client = client;
    this.queue = queue;
    this.options = options;
    this.handler = handler;
  }

  /** Whether the broker is pushing messages to it now. */
  public boolean isConnected() {
    synchronized (lock) {
      return leases.isSubscribed();
    }
  }

  /** It completes once this is closed. It fails if this ends for good, as on a revoked key. */
  public CompletableFuture<Void> done() {
    return done.copy();
  }

  /**
   * Waits up to the drain timeout for the handlers that are running, unless the caller is itself a
   * handler. Messages that have not begun go back with no attempt spent.
   */
  @Override
  public void close() {
    beginClosing();
    if (!Attempt.isOnThisThread()) {
      done.exceptionally(reported -> null).join();
    }
  }

  void beginClosing() {
    synchronized (lock) {
      if (!isClosing) {
        isClosing = true;
        Leases last = leases;
        last.unsubscribe(() -> last.release(takeWaiting()));
        lock.notifyAll();
        Threads.start("headrace-" + queue + "-closing", false, this::drain);
      }
    }
  }

  /** The first subscribe gives up as any call does. Later ones never do. */
  void start() {
    for (Attempts attempts = new Attempts(client.endpoint); leases == null; ) {
      try {
        leases = new Leases(client, queue, options, this::accept);
      } catch (IOException | HeadraceException e) {
        attempts.pauseAfter(e);
      }
    }
    Leases first = leases;
    // The reader keeps the program running. A handler that hangs must not.
    Threads.start("headrace-" + queue + "-reader", false, () -> keepOpen(first));
    for (int number = 1; number <= options.concurrency; number++) {
      Threads.start("headrace-" + queue + "-" + number, true, this::handleAll);
    }
  }

  private void keepOpen(Leases first) {
    try {
      for (Leases current = first; current != null; ) {
        Exception cause = current.read();
        takeWaiting(); // Their leases have ended with the connection.
        current = reopen(cause);
      }
    } catch (RuntimeException | Error e) {
      LOG.log(ERROR, "the subscription to " + queue + " has ended", e);
      synchronized (lock) {
        failure = e;
      }
      beginClosing();
    }
  }

  /** Null once this is closing. */
  private Leases reopen(Exception cause) {
    if (isClosing()) {
      return null;
    }
    checkMayPass(cause);
    LOG.log(WARNING, "resubscribing to {0}: {1}", queue, cause);
    for (Backoff backoff = new Backoff(); !isClosing(); ) {
      backoff.pause();
      try {
        Leases opened = new Leases(client, queue, options, this::accept);
        synchronized (lock) {
          if (isClosing) {
            opened.close();
          } else {
            leases = opened;
          }
        }
        return opened;
      } catch (IOException | HeadraceException e) {
        checkMayPass(e);
      }
    }
    return null;
  }

  private static void checkMayPass(Exception cause) {
    boolean isBusy = Errors.isUnavailable(cause) || Errors.hasCode(cause, "limit_reached");
    boolean isLost = Errors.hasCode(cause, "outcome_unknown") || Errors.hasCode(cause, "stalled");
    if (cause instanceof RuntimeException fatal && !isBusy && !isLost) {
      throw fatal;
    }
  }

  private boolean isClosing() {
    synchronized (lock) {
      return isClosing;
    }
  }

  private void accept(List<Message> messages) {
    synchronized (lock) {
      waiting.addAll(messages);
      if (waiting.size() > options.messagesHeld()) { // So some have lost their leases.
        waiting.removeIf(Subscription::hasLapsed);
      }
      lock.notifyAll();
    }
  }

  private static boolean hasLapsed(Message message) {
    if (message.holder.holds(message)) {
      return false;
    }
    message.holder.release(List.of(message)); // The broker may think otherwise.
    return true;
  }

  private List<Message> takeWaiting() {
    synchronized (lock) {
      List<Message> messages = List.copyOf(waiting);
      waiting.clear();
      return messages;
    }
  }

  private void handleAll() {
    try {
      for (Attempt attempt; (attempt = next()) != null; ) {
        attempt.run(handler);
        synchronized (lock) {
          running.remove(attempt);
        }
      }
    } catch (InterruptedException e) {
      // Somebody has interrupted an idle thread, which can only be a request to stop.
    } finally {
      beginClosing();
    }
  }

  /** Null once this is closing. */
  private Attempt next() throws InterruptedException {
    synchronized (lock) {
      while (!isClosing) {
        Message message = takeFirstToBegin();
        if (message == null) {
          lock.wait(waiting.isEmpty() ? 0 : CHECK_MS); // An attempt that times out tells nobody.
        } else if (!hasLapsed(message)) {
          Attempt attempt = new Attempt(message, options.timeout);
          running.add(attempt);
          return attempt;
        }
      }
      return null;
    }
  }

  /** A message comes again if its lease is lost, although its handler may still be at work. */
  private Message takeFirstToBegin() {
    for (Iterator<Message> each = waiting.iterator(); each.hasNext(); ) {
      Message message = each.next();
      if (message.deliveries() == 1 || running.stream().noneMatch(run -> run.isAtWorkOn(message))) {
        each.remove();
        return message;
      }
    }
    return null;
  }

  private void drain() {
    Deadline end = Deadline.after(options.drainTimeout);
    Leases last;
    Throwable cause;
    synchronized (lock) {
      try {
        while (!end.hasPassed() && running.stream().anyMatch(Attempt::isWorthWaitingFor)) {
          lock.wait(CHECK_MS);
        }
      } catch (InterruptedException e) {
        // It is no longer wanted, so the handlers get no more time.
      }
      running.forEach(each -> each.giveUp("the handler had not ended when its worker stopped"));
      last = leases;
      cause = failure;
    }
    last.close().join();
    if (cause == null) {
      done.complete(null);
    } else {
      done.completeExceptionally(cause);
    }
  }
}
