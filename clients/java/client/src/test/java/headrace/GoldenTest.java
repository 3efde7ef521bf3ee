package headrace;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import headrace.internal.Command;
import headrace.internal.Receipt;
import headrace.internal.RequestWriter;
import headrace.internal.Route;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HexFormat;
import java.util.List;
import org.junit.jupiter.api.Test;

/** The bytes that every client is tested against. */
class GoldenTest {
  private final JsonObject golden;

  GoldenTest() throws IOException {
    String text = Files.readString(Path.of("../../../tests/every_client/golden.json"));
    golden = JsonParser.parseString(text).getAsJsonObject();
  }

  @Test
  void packedBatches() {
    for (JsonElement each : golden.getAsJsonArray("batches")) {
      JsonObject batch = each.getAsJsonObject();
      byte[] packed = HexFormat.of().parseHex(batch.get("packed").getAsString());
      var views = Message.unpack(packed, null, null).stream().map(Driver::view).toList();
      assertEquals(batch.get("messages"), Driver.JSON.toJsonTree(views));
    }
  }

  @Test
  void shardsOfQueues() {
    for (JsonElement each : golden.getAsJsonArray("queue_shards")) {
      JsonArray row = each.getAsJsonArray();
      Route route = Route.ofQueue(row.get(0).getAsString());
      assertEquals(row.get(2).getAsInt(), route.shard(row.get(1).getAsInt()), row.toString());
    }
  }

  @Test
  void shardsOfLeases() {
    for (JsonElement each : golden.getAsJsonArray("lease_shards")) {
      JsonArray row = each.getAsJsonArray();
      Route route = Route.ofToken(HexFormat.fromHexDigitsToLong(row.get(0).getAsString()));
      assertEquals(row.get(2).getAsInt(), route.shard(row.get(1).getAsInt()), row.toString());
    }
  }

  @Test
  void receipts() {
    String refusal = "no longer held: " + String.join(" ", texts("receipts", "single"));
    List<Receipt> merged = Receipt.merge(Receipt.namedIn(refusal));
    assertEquals(texts("receipts", "merged"), merged.stream().map(Receipt::toString).toList());
  }

  @Test
  void request() throws IOException {
    var sent = new ByteArrayOutputStream();
    Command command = new Command(Route.ANY, texts("request", "words").toArray());
    new RequestWriter(sent).write(command.words);
    String expected = golden.getAsJsonObject("request").get("bytes").getAsString();
    assertEquals(expected, sent.toString(UTF_8));
  }

  private List<String> texts(String group, String name) {
    JsonArray texts = golden.getAsJsonObject(group).getAsJsonArray(name);
    return texts.asList().stream().map(JsonElement::getAsString).toList();
  }
}
