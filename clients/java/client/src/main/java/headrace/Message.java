package headrace;

import static java.nio.charset.StandardCharsets.US_ASCII;
import static java.nio.charset.StandardCharsets.UTF_8;

import headrace.internal.Errors;
import headrace.internal.PackedBatch;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.charset.CharacterCodingException;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;

/**
 * A message that is leased to this client. It is a view of the batch that it came in.
 *
 * <p>Each method that settles it returns once that is on disk, and throws {@link
 * LeaseLostException} if it is no longer leased.
 */
public final class Message {
  final PackedBatch batch;
  final int index;
  final Leases holder; // Null unless a subscription delivered it.
  volatile Attempt attempt; // Null until a handler is given it.
  volatile boolean isSettled;
  volatile RuntimeException failedCall; // Why a call other than a plain ack did not settle it.
  private final Client client;

  private Message(Client client, Leases holder, PackedBatch batch, int index) {
    this.client = client;
    this.holder = holder;
    this.batch = batch;
    this.index = index;
  }

  static List<Message> unpack(byte[] packed, Client client, Leases holder) {
    PackedBatch batch = new PackedBatch(packed);
    List<Message> messages = new ArrayList<>(batch.size);
    for (int index = 0; index < batch.size; index++) {
      messages.add(new Message(client, holder, batch, index));
    }
    return Collections.unmodifiableList(messages);
  }

  /** It stays the same through retries, dead-lettering and redrives. */
  public String id() {
    return new String(batch.id(index), US_ASCII);
  }

  /** The queue that delivered it. */
  public String queue() {
    return batch.queue;
  }

  /** A new copy of the body. */
  public byte[] body() {
    return batch.bodies.bytes(index);
  }

  /**
   * The body as text.
   *
   * @throws UncheckedIOException if it is not UTF-8
   */
  public String text() {
    try {
      return UTF_8.newDecoder().decode(ByteBuffer.wrap(body())).toString();
    } catch (CharacterCodingException e) {
      throw new UncheckedIOException("the body of message " + id() + " is not UTF-8", e);
    }
  }

  /** In the order in which they were published. */
  public Map<String, String> headers() {
    Map<String, String> headers = new LinkedHashMap<>();
    for (int each = batch.firstHeader(index); each < batch.firstHeader(index + 1); each++) {
      headers.put(batch.headerNames.text(each), batch.headerValues.text(each));
    }
    return Collections.unmodifiableMap(headers);
  }

  /** The key that it was published with. */
  public Optional<String> key() {
    return Optional.of(batch.keys.text(index)).filter(key -> !key.isEmpty());
  }

  /** From 0 to 9. */
  public int priority() {
    return batch.priority(index);
  }

  /** It is 1 at first, and one more after each nack, expired lease or lost consumer. */
  public int attempt() {
    return batch.attempt(index);
  }

  /** How often it has been leased, this time included. */
  public int deliveries() {
    return batch.deliveries(index);
  }

  /** How often it has been released with a delay. */
  public int deferrals() {
    return batch.deferrals(index);
  }

  /** How often it has been moved back from a dead-letter queue. */
  public int redrives() {
    return batch.redrives(index);
  }

  /** By the broker's clock. */
  public Instant publishedAt() {
    return Instant.ofEpochMilli(batch.publishedAtMs(index));
  }

  /** When it became ready, if it was delayed. */
  public Optional<Instant> dueAt() {
    return instant(batch.dueAtMs(index));
  }

  /** When its TTL ends, if it has one. */
  public Optional<Instant> expiresAt() {
    return instant(batch.expiresAtMs(index));
  }

  /** The text by which another process or protocol can settle this delivery. */
  public String receipt() {
    return batch.receipt(index).toString();
  }

  /** The work is done. */
  public void ack() {
    client.ack(List.of(this));
  }

  /**
   * Acks it, keeps a result and publishes other messages, all at once.
   *
   * <p>A full queue or disk leaves the message leased. In a handler, the call then waits for room
   * until the subscription is closed.
   */
  public void ack(Completion completion) {
    Runnable ack = () -> client.settle("HR.COMPLETE", List.of(this), completion::addTo);
    try {
      ack.run();
    } catch (HeadraceException e) {
      if (attempt == null || !Errors.isFull(e)) {
        throw e;
      }
      attempt.waitForRoom(e, ack);
    }
  }

  /** The attempt failed. It is retried after the queue's backoff, or else dead-lettered. */
  public void nack(String error) {
    nack(error, new Requeue());
  }

  /** The same, at a time or a place of the caller's choice. */
  public void nack(String error, Requeue requeue) {
    client.nack(List.of(this), error, requeue);
  }

  /** Gives it back without spending an attempt. */
  public void release() {
    release(new Requeue());
  }

  /** The same, at a time or a place of the caller's choice. */
  public void release(Requeue requeue) {
    client.release(List.of(this), requeue);
  }

  /** Dead-letters it now, because no retry can help. */
  public void reject(String reason) {
    client.reject(List.of(this), reason);
  }

  /** Makes its lease end this long from now. */
  public void extend(Duration lease) {
    client.extend(List.of(this), lease);
  }

  /** Says how far the work has come, for {@link Client#track} to show. */
  public void progress(String text) {
    client.underLease(Settling.command("HR.PROGRESS", List.of(this)).add(text), List.of(this));
  }

  private static Optional<Instant> instant(long millis) {
    return millis == 0 ? Optional.empty() : Optional.of(Instant.ofEpochMilli(millis));
  }

  @Override
  public String toString() {
    return "Message " + id() + " of " + queue() + ", attempt " + attempt();
  }
}
