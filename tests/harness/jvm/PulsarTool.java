import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Base64;
import java.util.List;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.api.Message;
import org.apache.pulsar.client.api.MessageId;
import org.apache.pulsar.client.api.PulsarClient;
import org.apache.pulsar.client.api.PulsarClientException;

/** Takes one topic a line, and prints its messages with Pulsar's own reader. An empty line ends each answer. */
public class PulsarTool {
    static final int PATIENCE_SECONDS = 90;

    public static void main(String[] arguments) {
        try {
            var client = PulsarClient.builder().serviceUrl(arguments[0])
                .operationTimeout(PATIENCE_SECONDS, TimeUnit.SECONDS).build();
            var topics = new BufferedReader(new InputStreamReader(System.in));
            for (String topic; (topic = topics.readLine()) != null; System.out.println()) {
                var partitions = partitions(client, topic);
                for (int at = 0; at < partitions.size(); at++) read(client, partitions.get(at), at);
            }
        } catch (Throwable failure) {
            failure.printStackTrace();
            // The client's threads would keep the process alive.
            System.exit(1);
        }
        System.exit(0);
    }

    /** None for a missing topic, which a reader would create. */
    static List<String> partitions(PulsarClient client, String topic) throws Exception {
        try {
            return client.getPartitionsForTopic(topic, false).get();
        } catch (ExecutionException failure) {
            boolean isMissing = failure.getCause() instanceof PulsarClientException.TopicDoesNotExistException
                || failure.getCause() instanceof PulsarClientException.NotFoundException;
            if (isMissing) return List.of();
            throw failure;
        }
    }

    static void read(PulsarClient client, String name, int partition) throws Exception {
        try (var reader = client.newReader().topic(name).startMessageId(MessageId.earliest).create()) {
            while (reader.hasMessageAvailable()) {
                var message = reader.readNext(PATIENCE_SECONDS, TimeUnit.SECONDS);
                if (message == null) throw new IllegalStateException(name + " has a message that cannot be read");
                print(message, partition);
            }
        }
    }

    static void print(Message<byte[]> message, int partition) {
        byte[] key = message.hasKey() ? message.getKeyBytes() : null;
        var line = new StringBuilder(partition + " " + text(key) + " " + text(message.getData()));
        message.getProperties().forEach(
            (name, value) -> line.append(" " + text(name.getBytes(UTF_8)) + " " + text(value.getBytes(UTF_8))));
        System.out.println(line);
    }

    static String text(byte[] bytes) {
        return bytes == null ? "-" : Base64.getEncoder().encodeToString(bytes);
    }
}
