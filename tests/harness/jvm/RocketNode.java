import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.lang.reflect.Field;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.TreeMap;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.auth.config.AuthConfig;
import org.apache.rocketmq.broker.BrokerController;
import org.apache.rocketmq.client.consumer.DefaultMQPullConsumer;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.MQClientAPIImpl;
import org.apache.rocketmq.client.impl.factory.MQClientInstance;
import org.apache.rocketmq.common.BrokerConfig;
import org.apache.rocketmq.common.MixAll;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.common.namesrv.NamesrvConfig;
import org.apache.rocketmq.common.topic.TopicValidator;
import org.apache.rocketmq.namesrv.NamesrvController;
import org.apache.rocketmq.remoting.netty.NettyClientConfig;
import org.apache.rocketmq.remoting.netty.NettyServerConfig;
import org.apache.rocketmq.remoting.protocol.ResponseCode;
import org.apache.rocketmq.remoting.protocol.body.AclInfo;
import org.apache.rocketmq.remoting.protocol.body.UserInfo;
import org.apache.rocketmq.store.DefaultMessageStore;
import org.apache.rocketmq.store.config.MessageStoreConfig;
import org.apache.rocketmq.store.ha.DefaultHAService;

/**
 * RocketNode FOLDER NAME_SERVER_PORT CLIENT_PORT BROKER...: RocketMQ's own name server and brokers in one process. Each
 * broker has the settings in FOLDER/BROKER.properties. The client port opens last, and runs the tests' commands with
 * RocketMQ's own client.
 */
@SuppressWarnings({"deprecation", "removal"})
public class RocketNode {
    static final String HOST = "127.0.0.1";
    static final long TIMEOUT_MS = 60_000;
    static final Map<String, BrokerController> BROKERS = new TreeMap<>();
    static Path folder;
    static DefaultMQPullConsumer consumer;
    static MQClientInstance client;

    public static void main(String[] arguments) {
        try {
            folder = Path.of(arguments[0]);
            startNameServer(Integer.parseInt(arguments[1]));
            for (String name : List.of(arguments).subList(3, arguments.length)) startBroker(name);
            consumer = new DefaultMQPullConsumer("reader", new AclClientRPCHook(new SessionCredentials("admin", "admin")));
            consumer.setNamesrvAddr(HOST + ":" + arguments[1]);
            consumer.setMqClientApiTimeout((int) TIMEOUT_MS);
            consumer.start();
            client = consumer.getDefaultMQPullConsumerImpl().getRebalanceImpl().getmQClientFactory();
            HttpServer http = HttpServer.create(new InetSocketAddress(HOST, Integer.parseInt(arguments[2])), 0);
            http.createContext("/", RocketNode::answer);
            http.start();
        } catch (Throwable failure) {
            // The servers' threads would keep the process alive.
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    static void startNameServer(int port) throws Exception {
        var listener = new NettyServerConfig();
        listener.setBindAddress(HOST);
        listener.setListenPort(port);
        // Otherwise it connects to itself at the machine's outside address.
        var outgoing = new NettyClientConfig();
        outgoing.setScanAvailableNameSrv(false);
        var server = new NamesrvController(new NamesrvConfig(), listener, outgoing);
        if (!server.initialize()) throw new IllegalStateException("the name server did not start");
        server.start();
    }

    static void startBroker(String name) throws Exception {
        var settings = new Properties();
        try (var file = Files.newBufferedReader(folder.resolve(name + ".properties"))) {
            settings.load(file);
        }
        var listener = filled(new NettyServerConfig(), settings);
        var broker = new BrokerController(filled(new BrokerConfig(), settings), listener, new NettyClientConfig(),
            filled(new MessageStoreConfig(), settings), filled(new AuthConfig(), settings));
        // The VIP channel would take the unreserved port two below. This way the kernel chooses one.
        int port = listener.getListenPort();
        listener.setListenPort(0);
        if (!broker.initialize()) throw new IllegalStateException(name + " did not start");
        listener.setListenPort(port);
        set(DefaultMessageStore.class, "haService", broker.getMessageStore(), new LoopbackReplication());
        broker.start();
        BROKERS.put(name, broker);
    }

    static <T> T filled(T config, Properties settings) {
        MixAll.properties2Object(settings, config);
        return config;
    }

    /** No setting keeps the port for replicas on loopback. */
    static class LoopbackReplication extends DefaultHAService {
        @Override
        public void init(DefaultMessageStore store) throws IOException {
            super.init(store);
            set(AcceptSocketService.class, "socketAddressListen", acceptSocketService, new InetSocketAddress(HOST, 0));
        }
    }

    static void set(Class<?> owner, String name, Object object, Object value) {
        try {
            Field field = owner.getDeclaredField(name);
            field.setAccessible(true);
            field.set(object, value);
        } catch (ReflectiveOperationException failure) {
            throw new IllegalStateException(failure);
        }
    }

    static void answer(HttpExchange exchange) throws IOException {
        var text = new StringWriter();
        int status = 200;
        try {
            run(new String(exchange.getRequestBody().readAllBytes(), UTF_8).split(" "), new PrintWriter(text));
        } catch (Exception failure) {
            status = 500;
            failure.printStackTrace(new PrintWriter(text));
        }
        byte[] body = text.toString().getBytes(UTF_8);
        exchange.sendResponseHeaders(status, body.length == 0 ? -1 : body.length);
        exchange.getResponseBody().write(body);
        exchange.close();
    }

    static void run(String[] words, PrintWriter out) throws Exception {
        switch (words[0]) {
            case "start" -> {
                if (!BROKERS.containsKey(words[1])) startBroker(words[1]);
            }
            case "stop" -> BROKERS.remove(words[1]).shutdown();
            case "register" -> BROKERS.values().forEach(it -> it.registerBrokerAll(true, false, true));
            case "brokers" -> api().getBrokerClusterInfo(TIMEOUT_MS).getBrokerAddrTable().keySet().forEach(out::println);
            case "queues" -> queues(words[1]).forEach(it -> out.println(it.getBrokerName()));
            case "read" -> read(words[1], out);
            default -> {
                for (var broker : BROKERS.values()) administer(broker.getBrokerAddr(), words);
            }
        }
    }

    static void administer(String address, String[] words) throws Exception {
        switch (words[0]) {
            case "create" -> {
                int count = Integer.parseInt(words[2]);
                var topic = new TopicConfig(words[1], count, count);
                topic.setAttributes(pairs(words, 3));
                api().createTopic(address, TopicValidator.AUTO_CREATE_TOPIC_KEY_TOPIC, topic, TIMEOUT_MS);
            }
            case "configure" -> {
                var settings = new Properties();
                settings.putAll(pairs(words, 1));
                api().updateBrokerConfig(address, settings, TIMEOUT_MS);
            }
            case "user" -> {
                api().createUser(address, UserInfo.of(words[1], words[2], "Normal"), TIMEOUT_MS);
                var rights = AclInfo.of("User:" + words[1], List.of("Topic:" + words[3]), List.of("Pub"), List.of(), "Allow");
                api().createAcl(address, rights, TIMEOUT_MS);
            }
            default -> throw new IllegalArgumentException(words[0]);
        }
    }

    static Map<String, String> pairs(String[] words, int first) {
        Map<String, String> pairs = new TreeMap<>();
        for (int at = first; at < words.length; at += 2) pairs.put(words[at], words[at + 1]);
        return pairs;
    }

    /** In the Java producer's order. */
    static List<MessageQueue> queues(String topic) throws Exception {
        try {
            var route = api().getTopicRouteInfoFromNameServer(topic, TIMEOUT_MS);
            return MQClientInstance.topicRouteData2TopicPublishInfo(topic, route).getMessageQueueList();
        } catch (MQClientException failure) {
            if (failure.getResponseCode() == ResponseCode.TOPIC_NOT_EXIST) return List.of();
            throw failure;
        }
    }

    /** Prints each message's queue number, tag and body. */
    static void read(String topic, PrintWriter out) throws Exception {
        // A broker confirms a message before it enters it in its queue.
        for (var broker : BROKERS.values()) {
            while (broker.getMessageStore().dispatchBehindBytes() > 0) Thread.sleep(1);
        }
        var queues = queues(topic);
        for (var queue : queues) {
            for (long offset = 0, end = consumer.maxOffset(queue); offset < end; ) {
                var pulled = consumer.pull(queue, "*", offset, 1000, TIMEOUT_MS);
                for (var message : pulled.getMsgFoundList()) {
                    String body = Base64.getEncoder().encodeToString(message.getBody());
                    out.println(queues.indexOf(queue) + " " + message.getTags() + " " + body);
                }
                offset = pulled.getNextBeginOffset();
            }
        }
    }

    static MQClientAPIImpl api() {
        return client.getMQClientAPIImpl();
    }
}
