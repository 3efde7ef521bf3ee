package headrace.internal;

import headrace.HeadraceException;
import java.io.IOException;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.Map;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Semaphore;

/** Runs commands for any number of threads, and retries each as needed. */
public final class Pool implements AutoCloseable {
  private static final int MAX_CALLS = 64; // In flight at once, long polls aside. The rest wait.

  /** What one command borrows: a producer's numbering, and a connection to each broker used. */
  private static final class Slot {
    final String producer = UUID.randomUUID().toString();
    final Map<Address, Connection> connections = new ConcurrentHashMap<>();
    long sequence;

    void close() {
      connections.values().forEach(Connection::close);
    }
  }

  private final Endpoint endpoint;
  private final Deque<Slot> idle = new ArrayDeque<>();
  private final Set<Slot> polling = ConcurrentHashMap.newKeySet();
  private final Semaphore turns = new Semaphore(MAX_CALLS, true);
  private volatile long gaveUpNanos = System.nanoTime(); // When a command last ran out of retries.
  private boolean isClosed;

  public Pool(Endpoint endpoint) {
    this.endpoint = endpoint;
  }

  /** Throws at once if no broker answers. */
  public Pool connect() {
    Slot slot = borrow();
    try {
      endpoint.reach(Route.ANY, slot.connections);
      return this;
    } catch (IOException failure) {
      throw endpoint.unreachable(failure);
    } finally {
      giveBack(slot);
    }
  }

  /** The reply. A refusal is thrown. */
  public Object run(Command command) {
    Attempts attempts = new Attempts(endpoint);
    if (command.pollEnd != null) {
      return runNow(command, attempts);
    }
    long calledNanos = System.nanoTime();
    try {
      turns.acquire();
    } catch (InterruptedException e) {
      throw Errors.interrupted();
    }
    try {
      if (gaveUpNanos - calledNanos > 0) {
        attempts.countWait(calledNanos);
      }
      return runNow(command, attempts);
    } catch (HeadraceException e) {
      if (Errors.isUnavailable(e) || Errors.hasCode(e, "outcome_unknown")) {
        gaveUpNanos = System.nanoTime();
      }
      throw e;
    } finally {
      turns.release();
    }
  }

  private Object runNow(Command command, Attempts attempts) {
    Slot slot = borrow();
    try {
      if (command.pollEnd != null) {
        polling.add(slot);
      }
      Object reply = runOn(slot, command, attempts);
      if (reply instanceof HeadraceException refusal) {
        throw refusal;
      }
      return reply;
    } finally {
      polling.remove(slot);
      giveBack(slot);
    }
  }

  private Object runOn(Slot slot, Command command, Attempts attempts) {
    long sequence = ++slot.sequence;
    while (true) {
      Connection connection = null;
      try {
        connection = endpoint.reach(command.route, slot.connections);
        var request = attempts.request(command, slot.producer, sequence, connection.maxRequest);
        Object reply = connection.call(command, request);
        if (Errors.isUnavailable(reply)) {
          throw (HeadraceException) reply;
        }
        return reply;
      } catch (IOException | HeadraceException failure) {
        if (connection != null && failure instanceof IOException) {
          endpoint.routing.markDown(connection.address);
        }
        checkMayRetry(attempts);
        attempts.pauseAfter(failure);
        checkMayRetry(attempts);
      }
    }
  }

  /** A caller who is told only of the close would take it that nothing had been stored. */
  private void checkMayRetry(Attempts attempts) {
    if (!attempts.isInDoubt()) {
      checkOpen();
    }
  }

  /** Throws once the pool has been closed. */
  public synchronized void checkOpen() {
    if (isClosed) {
      throw new IllegalStateException("this client is closed");
    }
  }

  private synchronized Slot borrow() {
    checkOpen();
    return idle.isEmpty() ? new Slot() : idle.pop();
  }

  private synchronized void giveBack(Slot slot) {
    if (isClosed || idle.size() == MAX_CALLS) {
      slot.close();
    } else {
      idle.push(slot);
    }
  }

  /** A long poll ends now. Another call under way is retried only if it may have taken effect. */
  @Override
  public synchronized void close() {
    isClosed = true;
    polling.forEach(Slot::close);
    idle.forEach(Slot::close);
    idle.clear();
  }
}
