package headrace.internal;

import java.io.IOException;
import java.io.OutputStream;
import java.util.List;

/** Writes requests in RESP, through one small buffer, so that a batch is never copied whole. */
public final class RequestWriter {
  private static final int BUFFER_BYTES = 1 << 16;
  private static final byte[] LINE_END = {'\r', '\n'};

  private final OutputStream output;
  private final byte[] buffer = new byte[BUFFER_BYTES];
  private int filled;

  public RequestWriter(OutputStream output) {
    this.output = output;
  }

  /** How many bytes a request takes. */
  static long sizeOf(List<byte[]> words) {
    long size = headBytes(words.size());
    for (byte[] word : words) {
      size += (long) headBytes(word.length) + word.length + LINE_END.length;
    }
    return size;
  }

  /** Returns once the stream has all of it. */
  public void write(List<byte[]> words) throws IOException {
    putHead('*', words.size());
    for (byte[] word : words) {
      putHead('$', word.length);
      put(word);
      put(LINE_END);
    }
    flush();
  }

  private static int headBytes(int number) {
    return number < 10 ? 2 + LINE_END.length : 1 + headBytes(number / 10);
  }

  private void putHead(char kind, int number) throws IOException {
    int length = headBytes(number) - LINE_END.length;
    if (filled + length > buffer.length) {
      flush();
    }
    buffer[filled] = (byte) kind;
    for (int place = length - 1, rest = number; place > 0; place--, rest /= 10) {
      buffer[filled + place] = (byte) ('0' + rest % 10);
    }
    filled += length;
    put(LINE_END);
  }

  private void put(byte[] bytes) throws IOException {
    for (int done = 0; done < bytes.length; ) {
      if (filled == buffer.length) {
        flush();
      }
      int count = Math.min(bytes.length - done, buffer.length - filled);
      System.arraycopy(bytes, done, buffer, filled, count);
      done += count;
      filled += count;
    }
  }

  private void flush() throws IOException {
    output.write(buffer, 0, filled);
    filled = 0;
  }
}
