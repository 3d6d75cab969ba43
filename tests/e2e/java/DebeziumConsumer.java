import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.FileReader;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.Properties;

/** Runs Debezium's embedded engine with a properties file, and prints each record, until SIGTERM. */
public class DebeziumConsumer {
    public static void main(String[] args) throws Exception {
        Properties settings = new Properties();
        settings.load(new FileReader(args[0]));
        DebeziumEngine<ChangeEvent<String, String>> engine = DebeziumEngine.create(Json.class)
            .using(settings)
            .notifying(record -> System.out.println("record " + record.destination() + " " + record.value()))
            .using((succeeded, message, error) -> {
                if (!succeeded) {
                    System.out.println("failed: " + message + ": " + error);
                    Runtime.getRuntime().halt(1);
                }
            })
            .build();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            try {
                engine.close();
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }));
        engine.run();
    }
}
