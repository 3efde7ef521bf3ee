package headrace.internal;

import static java.nio.charset.StandardCharsets.UTF_8;

import headrace.HeadraceException;
import java.io.EOFException;
import java.io.IOException;
import java.io.InputStream;
import java.net.ProtocolException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.function.IntFunction;

/**
 * Reads the part of RESP 3 that a broker speaks.
 *
 * <p>A reply is null, bytes, a {@code Long}, a {@code Double}, a list, {@link Fields}, a {@link
 * Push}, or a {@link HeadraceException}, which is returned and not thrown.
 */
public final class Resp {
  // The JDK copies each read through a native buffer of its size, which it then keeps.
  private static final int CHUNK_BYTES = 1 << 18;
  private static final int MAX_LINE_BYTES = 1 << 26;

  /** Messages that a subscription has been sent. */
  public record Push(byte[] packed) {}

  private final InputStream input;
  private byte[] buffer = new byte[1 << 14];
  private int start;
  private int stop;

  Resp(InputStream input) {
    this.input = input;
  }

  Object read() throws IOException {
    return read(byte[]::new);
  }

  Object read(IntFunction<byte[]> buffers) throws IOException {
    try {
      char kind = (char) next();
      return switch (kind) {
        case '$' -> blob(length(), buffers);
        case '+' -> line().getBytes(UTF_8);
        case ':' -> Long.valueOf(line());
        case ',' -> Double.valueOf(line());
        case '_' -> nothing();
        case '*' -> list();
        case '%' -> map();
        case '>' -> new Push((byte[]) list().get(2));
        case '-' -> error(line());
        default -> throw new ProtocolException("a reply cannot begin with " + kind);
      };
    } catch (NumberFormatException | ClassCastException e) {
      throw new ProtocolException(e.toString());
    }
  }

  private Object nothing() throws IOException {
    line();
    return null;
  }

  private List<Object> list() throws IOException {
    List<Object> items = new ArrayList<>();
    for (int left = length(); left > 0; left--) {
      items.add(read());
    }
    return items;
  }

  private Fields map() throws IOException {
    Map<String, Object> fields = new LinkedHashMap<>();
    for (int left = length(); left > 0; left--) {
      fields.put(Fields.decode(read()), read());
    }
    return new Fields(fields);
  }

  private static HeadraceException error(String line) {
    String[] parts = line.split(" ", 2);
    return new HeadraceException(parts[0].toLowerCase(Locale.ROOT), parts[parts.length - 1], null);
  }

  private byte[] blob(int length, IntFunction<byte[]> buffers) throws IOException {
    byte[] blob = buffers.apply(length);
    int done = Math.min(length, stop - start);
    System.arraycopy(buffer, start, blob, 0, done);
    start += done;
    while (done < length) {
      done += receive(blob, done, length);
    }
    next();
    next();
    return blob;
  }

  /** A batch has hundreds of these, so it makes no string of them. */
  private int length() throws IOException {
    long length = 0;
    for (byte digit = next(); digit != '\r'; digit = next()) {
      length = 10 * length + digit - '0';
      if (digit < '0' || digit > '9' || length > Integer.MAX_VALUE) {
        throw new ProtocolException("a reply has a bad length");
      }
    }
    next();
    return (int) length;
  }

  private String line() throws IOException {
    for (int length = 0; ; length++) {
      if (start + length == stop) {
        fill();
      }
      if (length > 0 && buffer[start + length] == '\n') {
        String line = new String(buffer, start, length - 1, UTF_8);
        start += length + 1;
        return line;
      }
    }
  }

  private byte next() throws IOException {
    if (start == stop) {
      fill();
    }
    return buffer[start++];
  }

  private void fill() throws IOException {
    System.arraycopy(buffer, start, buffer, 0, stop - start);
    stop -= start;
    start = 0;
    if (stop == MAX_LINE_BYTES) {
      throw new ProtocolException("a line does not end");
    }
    if (stop == buffer.length) {
      buffer = Arrays.copyOf(buffer, 2 * stop);
    }
    stop += receive(buffer, stop, buffer.length);
  }

  private int receive(byte[] into, int at, int end) throws IOException {
    int count = input.read(into, at, Math.min(end - at, CHUNK_BYTES));
    if (count < 0) {
      throw new EOFException("the broker closed the connection");
    }
    return count;
  }
}
