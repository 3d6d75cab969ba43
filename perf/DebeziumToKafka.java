import static java.nio.charset.StandardCharsets.UTF_8;

import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.JsonByteArray;
import java.io.FileOutputStream;
import java.io.ObjectOutputStream;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;

/** Debezium's engine, from the start of a binlog file to Kafka. Its arguments are settings, as name=value. */
public class DebeziumToKafka {
    public static void main(String[] arguments) throws Exception {
        var settings = new Properties();
        for (String argument : arguments) {
            settings.setProperty(argument.split("=", 2)[0], argument.split("=", 2)[1]);
        }
        storeOffset(settings);
        // Batches as large as the relay's; the default of 16 KiB costs the producer more.
        Map<String, Object> config = Map.of(
            "bootstrap.servers", settings.getProperty("brokers"), "acks", "all", "enable.idempotence", true,
            "linger.ms", 5, "batch.size", 1_000_000, "buffer.memory", 256L << 20);
        var producer = new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
        DebeziumEngine.create(JsonByteArray.class)
            .using(settings)
            .notifying(event -> producer.send(new ProducerRecord<>(event.destination(), event.key(), event.value())))
            .using((success, message, error) -> {
                System.err.println(message);
                for (Throwable cause = error; cause != null; cause = cause.getCause()) {
                    System.err.println(cause);
                }
                Runtime.getRuntime().halt(1);
            })
            .build()
            .run();
    }

    /** No setting starts it at a position, so write the file that an earlier run would have left. */
    static void storeOffset(Properties settings) throws Exception {
        String key = "[\"%s\",{\"server\":\"%s\"}]".formatted(settings.get("name"), settings.get("topic.prefix"));
        String offset = "{\"file\":\"%s\",\"pos\":4,\"gtids\":\"%s\"}".formatted(settings.get("file"), settings.get("gtids"));
        try (var file = new ObjectOutputStream(new FileOutputStream(settings.getProperty("offset.storage.file.filename")))) {
            file.writeObject(new HashMap<>(Map.of(key.getBytes(UTF_8), offset.getBytes(UTF_8))));
        }
    }
}
