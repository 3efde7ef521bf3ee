package headrace;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;

/** The Java client's part of bench/clients.py. */
record Benchmark(Client client, List<byte[]> bodies, int turn, int batch) {
  public static void main(String[] arguments) throws IOException {
    int[] numbers = Arrays.stream(arguments).skip(1).mapToInt(Integer::parseInt).toArray();
    String padding = "x".repeat(numbers[4] - 12);
    List<byte[]> bodies =
        IntStream.range(0, numbers[1])
            .mapToObj(number -> ("%012d".formatted(number) + padding).getBytes(UTF_8))
            .toList();
    try (Client client = Client.connect(arguments[0])) {
      System.out.println("ready");
      for (int pass = 0; pass < numbers[0]; pass++) {
        new Benchmark(client, bodies, numbers[2], numbers[3]).runPass();
      }
    }
  }

  private void runPass() throws IOException {
    for (int start = 0; start < bodies.size(); start += turn) {
      List<byte[]> some = bodies.subList(start, start + turn);
      System.out.println(timeTurn(() -> publish(some)));
    }
    List<byte[]> received = new ArrayList<>();
    while (received.size() < bodies.size()) {
      double seconds = timeTurn(() -> receive(received));
      boolean isLast = received.size() == bodies.size();
      if (isLast && !Arrays.deepEquals(received.toArray(), bodies.toArray())) {
        throw new AssertionError("the bodies have changed");
      }
      System.out.println(seconds);
    }
  }

  private void publish(List<byte[]> some) {
    for (int start = 0; start < some.size(); start += batch) {
      client.publishMany(
          "q", some.subList(start, start + batch).stream().map(Outgoing::of).toList());
    }
  }

  private void receive(List<byte[]> received) {
    for (int wanted = received.size() + turn; received.size() < wanted; ) {
      List<Message> messages = client.receive("q", batch, Duration.ZERO);
      messages.forEach(message -> received.add(message.body()));
      client.ack(messages);
    }
  }

  private static double timeTurn(Runnable work) throws IOException {
    if (System.in.read() < 0) {
      throw new IOException("the benchmark has ended");
    }
    long began = System.nanoTime();
    work.run();
    return (System.nanoTime() - began) / 1e9;
  }
}
