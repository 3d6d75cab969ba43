import com.fasterxml.jackson.databind.ObjectMapper;
import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import java.io.FileReader;
import java.io.PrintStream;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Properties;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.storage.SimpleHeaderConverter;

/**
 * Runs an engine for each properties file, and writes what a Connect worker would send to Kafka into FILE.records.
 * Each line is a JSON array of the topic, the key, the value and the headers, with bytes in base64.
 */
public class DebeziumRecorder {
    public static void main(String[] files) throws Exception {
        for (String file : files) {
            var settings = new Properties();
            settings.load(new FileReader(file));
            var out = new PrintStream(file + ".records", "UTF-8");
            JsonConverter keys = converter(settings, "key"), values = converter(settings, "value");
            var engine = DebeziumEngine.create(Connect.class)
                .using(settings)
                .notifying(event -> out.println(line(event.value(), keys, values)))
                .using((succeeded, message, error) -> {
                    System.out.println("ended: " + file + ": " + message + ": " + error);
                    Runtime.getRuntime().halt(1);
                })
                .build();
            new Thread(engine).start();
        }
    }

    static JsonConverter converter(Properties settings, String part) {
        var own = new HashMap<String, String>();
        for (String name : List.of("schemas.enable", "replace.null.with.default")) {
            own.put(name, settings.getProperty(part + ".converter." + name, "true"));
        }
        var converter = new JsonConverter();
        converter.configure(own, part.equals("key"));
        return converter;
    }

    static String line(SourceRecord record, JsonConverter keys, JsonConverter values) {
        String topic = record.topic();
        var headers = new ArrayList<List<Object>>();
        var texts = new SimpleHeaderConverter();
        for (var it : record.headers()) {
            headers.add(Arrays.asList(it.key(), texts.fromConnectHeader(topic, it.key(), it.schema(), it.value())));
        }
        byte[] key = keys.fromConnectData(topic, record.keySchema(), record.key());
        byte[] value = values.fromConnectData(topic, record.valueSchema(), record.value());
        return JSON.valueToTree(Arrays.asList(topic, key, value, headers)).toString();
    }

    static final ObjectMapper JSON = new ObjectMapper();
}
