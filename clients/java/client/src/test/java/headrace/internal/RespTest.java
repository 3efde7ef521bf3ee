package headrace.internal;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;

import headrace.HeadraceException;
import java.io.ByteArrayInputStream;
import java.io.EOFException;
import java.io.IOException;
import java.net.ProtocolException;
import java.util.Arrays;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

class RespTest {
  private static final String LONG = "é".repeat(20_000);

  @ParameterizedTest
  @ValueSource(ints = {1, 7, Integer.MAX_VALUE})
  void readsRepliesHoweverTheyAreCut(int bytesPerRead) throws IOException {
    Resp replies =
        reading(
            "%2\r\n$1\r\na\r\n*3\r\n:-5\r\n_\r\n,0.5\r\n+b\r\n$2\r\n\r\n\r\n"
                + (">3\r\n$8\r\nmessages\r\n$1\r\nq\r\n$40000\r\n" + LONG + "\r\n")
                + ("-QUEUE_FULL " + LONG + "\r\n_\r\n$5\r\ncut"),
            bytesPerRead);
    Fields map = (Fields) replies.read();
    assertEquals(Arrays.asList(-5L, null, 0.5), map.list("a"));
    assertEquals("\r\n", map.text("b").orElseThrow());
    assertEquals(LONG, Fields.decode(((Resp.Push) replies.read()).packed()));
    HeadraceException refusal = (HeadraceException) replies.read();
    assertEquals("queue_full", refusal.code());
    assertEquals(LONG, refusal.getMessage());
    assertNull(replies.read());
    assertThrows(EOFException.class, replies::read);
  }

  @ParameterizedTest
  @ValueSource(
      strings = {
        "HTTP/1.1 400 Bad Request\r\n",
        "$x\r\n",
        "$-7\r\n",
        "$4294967297\r\n",
        "%1\r\n:1\r\n:2\r\n"
      })
  void refusesWhatIsNotResp(String text) {
    assertThrows(ProtocolException.class, reading(text, 100)::read);
  }

  private static Resp reading(String text, int bytesPerRead) {
    return new Resp(
        new ByteArrayInputStream(text.getBytes(UTF_8)) {
          @Override
          public synchronized int read(byte[] into, int at, int length) {
            return super.read(into, at, Math.min(length, bytesPerRead));
          }
        });
  }
}
