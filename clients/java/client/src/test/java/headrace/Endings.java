package headrace;

import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.CyclicBarrier;
import java.util.concurrent.Semaphore;

/** Programs that must end by themselves, for tests/every_client/test_java.py. */
final class Endings {
  private static final SubscribeOptions PATIENT =
      new SubscribeOptions().drainTimeout(Duration.ofHours(1));

  private Endings() {}

  public static void main(String[] arguments) throws Exception {
    String queue = arguments[2];
    try (Client client = Client.connect(arguments[1])) {
      switch (arguments[0]) {
        case "exit" -> new Worker(client).handler(queue, PATIENT, message -> System.exit(3)).run();
        case "timeout" -> hang(client, queue, PATIENT.timeout(Duration.ofMillis(50)));
        case "drain" -> hang(client, queue, PATIENT.drainTimeout(Duration.ofMillis(50)));
        case "each_other" -> closeEachOther(client, queue);
        case "long_poll" -> closeDuringLongPoll(client, queue + "-empty");
        case "in_doubt" -> closeDuringPublish(client, queue);
        default -> throw new IllegalArgumentException(arguments[0]);
      }
    }
  }

  private static void hang(Client client, String queue, SubscribeOptions options) {
    Semaphore begun = new Semaphore(0);
    client.subscribe(
        queue,
        options,
        message -> {
          begun.release();
          new Semaphore(0).acquireUninterruptibly();
        });
    begun.acquireUninterruptibly();
  }

  private static void closeEachOther(Client client, String queue) throws Exception {
    client.publish(queue, "second");
    List<Subscription> both = new CopyOnWriteArrayList<>();
    CyclicBarrier ready = new CyclicBarrier(3);
    Handler closeBoth =
        message -> {
          ready.await();
          both.forEach(Subscription::close);
        };
    both.add(client.subscribe(queue, PATIENT, closeBoth));
    both.add(client.subscribe(queue, PATIENT, closeBoth));
    ready.await();
  }

  private static void closeDuringPublish(Client client, String queue) {
    var publish = CompletableFuture.supplyAsync(() -> client.publish(queue, "x"));
    while (client.stats(queue).published() == 0) {
      Thread.onSpinWait();
    }
    client.close();
    System.out.print(publish.join().id());
  }

  private static void closeDuringLongPoll(Client client, String queue) {
    final var poll =
        CompletableFuture.runAsync(() -> client.receive(queue, 1, Duration.ofHours(1)));
    while (client.stats(queue).consumers() == 0) {
      Thread.onSpinWait();
    }
    client.close();
    try (Client other = Client.connect(client.endpoint.toString())) {
      other.publish(queue, "not for the closed client");
    }
    Throwable ending = poll.handle((nothing, failure) -> failure.getCause()).join();
    System.exit(ending instanceof IllegalStateException ? 0 : 1);
  }
}
