package headrace.internal;

import headrace.HeadraceException;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.ProtocolException;
import java.net.Socket;
import java.net.SocketTimeoutException;
import java.nio.ByteBuffer;
import java.nio.channels.AsynchronousCloseException;
import java.nio.channels.SocketChannel;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.Future;
import java.util.function.IntFunction;
import javax.net.ssl.SSLParameters;
import javax.net.ssl.SSLSocket;

/**
 * One connection to a broker. One thread may read it while another writes.
 *
 * <p>Its timeout measures silence, so a reply may take any time while some of it keeps arriving.
 * Java cannot see how far a request has travelled, so a large one is given time by its size.
 */
public final class Connection implements AutoCloseable {
  private static final int SLOWEST_BYTES_PER_MS = 100;
  private static final int SMALL_REQUEST_BYTES = 1 << 14; // It always fits in the kernel's buffer.
  private static final int SHORT_CONNECT_MS = 2000; // For when there is another broker to try.
  private static final Duration ASKING = Duration.ofSeconds(1);

  final Address address;
  long maxRequest;
  private final Endpoint endpoint;
  // Unlike a plain socket, a channel heeds an interrupt.
  private final SocketChannel channel = SocketChannel.open();
  private final RequestWriter requests;
  private final WatchedInput input;
  private final Resp replies;
  private final Duration timeout;
  private String brokerId; // Null until it is greeted.

  Connection(Endpoint endpoint, Address address) throws IOException {
    this(endpoint, address, false);
  }

  /** One that `isAsking` about another broker waits only briefly, and asks nobody in its turn. */
  private Connection(Endpoint endpoint, Address address, boolean isAsking) throws IOException {
    this.timeout = isAsking ? ASKING : endpoint.timeout();
    this.endpoint = endpoint;
    this.address = address;
    try {
      Socket socket = connect();
      requests = new RequestWriter(socket.getOutputStream());
      input = new WatchedInput(socket, endpoint.routing, () -> !isAsking && hasLeft());
      replies = new Resp(input);
      greet();
    } catch (IOException | RuntimeException e) {
      close();
      checkInterrupt();
      throw e;
    }
  }

  private Socket connect() throws IOException {
    Socket socket = channel.socket();
    int timeoutMs = WatchedInput.millis(timeout);
    socket.connect(
        new InetSocketAddress(address.host(), address.port()),
        endpoint.routing.hasChoice() ? Math.min(timeoutMs, SHORT_CONNECT_MS) : timeoutMs);
    socket.setTcpNoDelay(true);
    socket.setKeepAlive(true);
    if (endpoint.tls == null) {
      return socket;
    }
    var factory = endpoint.tls.getSocketFactory();
    var secured = (SSLSocket) factory.createSocket(socket, address.host(), address.port(), true);
    SSLParameters parameters = secured.getSSLParameters();
    parameters.setEndpointIdentificationAlgorithm("HTTPS");
    secured.setSSLParameters(parameters);
    return secured;
  }

  void greet() throws IOException {
    Object reply;
    try {
      Command hello = endpoint.greeting();
      reply = call(hello, hello.words);
    } catch (ProtocolException e) {
      reply = null;
    }
    if (reply instanceof HeadraceException refusal && !refusal.code().equals("err")) {
      throw refusal;
    }
    if (!(reply instanceof Fields greeting
        && greeting.text("server").orElse("").equals("headrace"))) {
      throw Errors.invalid("what listens at " + address + " is not Headrace's RESP port");
    }
    endpoint.routing.learn(address, greeting);
    maxRequest = greeting.number("max_request");
    brokerId = greeting.text("broker").orElse("");
  }

  /** Greets another broker, which knows whether this one has been evicted. */
  private boolean hasLeft() {
    Address other = endpoint.routing.whomToAskAbout(address);
    try {
      if (other != null) {
        new Connection(endpoint, other, true).close();
      }
    } catch (IOException | HeadraceException failure) {
      endpoint.routing.markDown(other); // The next question goes to a third.
    }
    return endpoint.routing.hasLeft(address, brokerId);
  }

  /** Between calls, the only thing to read is the broker's goodbye. */
  boolean isUsable() {
    try {
      channel.configureBlocking(false);
      if (channel.read(ByteBuffer.allocate(1)) == 0) {
        channel.configureBlocking(true);
        return true;
      }
    } catch (IOException e) {
      // It is closed already.
    }
    close();
    return false;
  }

  /** One try at a command. A refusal is thrown. */
  public Object ask(Command command) throws IOException {
    Object reply = call(command, command.words);
    if (reply instanceof HeadraceException refusal) {
      throw refusal;
    }
    return reply;
  }

  /** Sends one try at a command. The reply may be a refusal. */
  Object call(Command command, List<byte[]> request) throws IOException {
    long size = RequestWriter.sizeOf(request);
    Duration patience = timeout.plusMillis(size / SLOWEST_BYTES_PER_MS);
    input.setPatience(patience.plus(command.patience));
    input.expectReply(command.patience);
    boolean mayBlock = size > SMALL_REQUEST_BYTES;
    Future<?> watchdog = mayBlock ? Threads.alarm(patience, this::close) : null;
    try {
      write(request);
    } catch (AsynchronousCloseException e) {
      throw noting(new SocketTimeoutException("Write timed out"));
    } finally {
      if (watchdog != null) {
        watchdog.cancel(false);
      }
    }
    return read(command.buffers);
  }

  /** After a failure, the connection is closed. */
  public void write(List<byte[]> request) throws IOException {
    input.expectReply(Duration.ZERO);
    try {
      requests.write(request);
    } catch (IOException e) {
      throw noting(e);
    }
  }

  /** The next reply or push. After a failure, the connection is closed. */
  public Object read() throws IOException {
    return read(byte[]::new);
  }

  private Object read(IntFunction<byte[]> buffers) throws IOException {
    try {
      Object reply = replies.read(buffers);
      if (Errors.isUnavailable(reply)) {
        endpoint.routing.markDown(address);
      }
      return reply;
    } catch (IOException e) {
      throw noting(e);
    } catch (OutOfMemoryError e) { // The rest of the reply would be taken for the next one.
      close();
      throw e;
    }
  }

  /** A broker that only hangs up may have handed a queue over, and be well. */
  private IOException noting(IOException failure) {
    close();
    checkInterrupt();
    if (failure instanceof SocketTimeoutException) {
      endpoint.routing.markDown(address);
    }
    return failure;
  }

  private static void checkInterrupt() {
    if (Thread.currentThread().isInterrupted()) {
      throw Errors.interrupted();
    }
  }

  /** It goes beneath TLS, whose own goodbye could block. */
  @Override
  public void close() {
    try {
      channel.close();
    } catch (IOException e) {
      // The descriptor is freed all the same.
    }
  }
}
