package headrace.internal;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.util.List;
import org.junit.jupiter.api.Test;

class RequestWriterTest {
  @Test
  void writesTheSameBytesWhereverItsBufferEnds() throws IOException {
    var sent = new ByteArrayOutputStream();
    var writer = new RequestWriter(sent);
    String last = "y".repeat(200_000);
    for (int length = 65_490; length < 65_540; length++) {
      String first = "x".repeat(length);
      List<byte[]> words = List.of(first.getBytes(UTF_8), new byte[0], last.getBytes(UTF_8));
      sent.reset();
      writer.write(words);
      String expected = "*3\r\n$%d\r\n%s\r\n$0\r\n\r\n$200000\r\n%s\r\n";
      assertEquals(expected.formatted(length, first, last), sent.toString(UTF_8));
      assertEquals(sent.size(), RequestWriter.sizeOf(words));
    }
  }
}
