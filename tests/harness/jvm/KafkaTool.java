import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.time.Duration;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Consumer;
import java.util.stream.Collectors;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewPartitions;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.admin.ScramCredentialInfo;
import org.apache.kafka.clients.admin.ScramMechanism;
import org.apache.kafka.clients.admin.UserScramCredentialUpsertion;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.internals.BuiltInPartitioner;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** Answers one command a line with Kafka's own admin client and consumer. An empty line ends each answer. */
public class KafkaTool {
    public static void main(String[] arguments) throws Exception {
        Map<String, Object> config = Map.of(
            "bootstrap.servers", arguments[0], "allow.auto.create.topics", "false",
            "isolation.level", "read_committed", "fetch.max.wait.ms", "20", "default.api.timeout.ms", "90000");
        var admin = Admin.create(config);
        var consumer = new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        var commands = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = commands.readLine()) != null; System.out.println()) {
            String[] words = line.split(" ");
            switch (words[0]) {
                case "topics" -> admin.listTopics().names().get().forEach(System.out::println);
                case "create" -> admin.createTopics(List.of(topic(words))).all().get();
                case "grow" -> {
                    var count = NewPartitions.increaseTo(Integer.parseInt(words[2]));
                    admin.createPartitions(Map.of(words[1], count)).all().get();
                }
                case "partitions" -> System.out.println(
                    admin.describeTopics(List.of(words[1])).allTopicNames().get().get(words[1]).partitions().size());
                case "scram" -> {
                    var kind = new ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 4096);
                    var user = new UserScramCredentialUpsertion(words[1], kind, words[2]);
                    admin.alterUserScramCredentials(List.of(user)).all().get();
                }
                case "count" -> {
                    var all = List.of(words).stream().skip(1).flatMap(it -> partitions(consumer, it).stream()).toList();
                    System.out.println(consumer.endOffsets(all).values().stream().mapToLong(it -> it).sum());
                }
                case "appended" -> {
                    var all = List.of(words).stream().skip(1).flatMap(it -> partitions(consumer, it).stream());
                    var ends = admin.listOffsets(all.collect(Collectors.toMap(it -> it, it -> OffsetSpec.latest())));
                    System.out.println(ends.all().get().values().stream().mapToLong(it -> it.offset()).sum());
                }
                case "read" -> {
                    var partitions = partitions(consumer, words[1]);
                    read(consumer, partitions, record -> print(record, partitions.size()));
                }
                case "records" -> {
                    var count = new AtomicLong();
                    read(consumer, partitions(consumer, words[1]), record -> count.incrementAndGet());
                    System.out.println(count);
                }
                default -> throw new IllegalArgumentException(line);
            }
        }
        System.exit(0);
    }

    /** From its name, its count of partitions, and settings as name=value. */
    static NewTopic topic(String[] words) {
        var settings = new HashMap<String, String>();
        for (String setting : List.of(words).subList(3, words.length)) {
            settings.put(setting.split("=")[0], setting.split("=")[1]);
        }
        return new NewTopic(words[1], Integer.parseInt(words[2]), (short) 1).configs(settings);
    }

    static List<TopicPartition> partitions(KafkaConsumer<?, ?> consumer, String topic) {
        return consumer.partitionsFor(topic).stream().map(it -> new TopicPartition(topic, it.partition())).toList();
    }

    /** Prints the record's partition, the one that the Java producer would choose, its key, value and headers. */
    static void print(ConsumerRecord<byte[], byte[]> record, int partitions) {
        int chosen = record.key() == null ? -1 : BuiltInPartitioner.partitionForKey(record.key(), partitions);
        var line = new StringBuilder(record.partition() + " " + chosen + " " + text(record.key()) + " " + text(record.value()));
        record.headers().forEach(it -> line.append(" " + text(it.key().getBytes(UTF_8)) + " " + text(it.value())));
        System.out.println(line);
    }

    static void read(
        KafkaConsumer<byte[], byte[]> consumer, List<TopicPartition> partitions, Consumer<ConsumerRecord<byte[], byte[]>> take) {
        consumer.assign(partitions);
        partitions.forEach(it -> consumer.seek(it, 0));
        var ends = consumer.endOffsets(partitions);
        while (partitions.stream().anyMatch(it -> consumer.position(it) < ends.get(it))) {
            consumer.poll(Duration.ofMillis(200)).forEach(take);
        }
        consumer.unsubscribe();
    }

    static String text(byte[] bytes) {
        return bytes == null ? "-" : Base64.getEncoder().encodeToString(bytes);
    }
}
