import com.google.gson.Gson;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.File;
import java.io.IOException;
import java.math.BigDecimal;
import java.net.InetSocketAddress;
import java.util.*;
import java.util.concurrent.Executors;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hbase.*;
import org.apache.hadoop.hbase.client.*;
import org.apache.hadoop.hbase.rest.RESTServer;
import org.apache.hadoop.hbase.util.Bytes;
import org.apache.hadoop.hbase.zookeeper.MiniZooKeeperCluster;
import org.apache.hadoop.util.StringUtils;

/**
 * HbaseNode FOLDER GATEWAY_PORT ZOOKEEPER_PORT CLIENT_PORT: HBase's own master, region server, ZooKeeper and REST gateway
 * in one process. The last port opens last, and runs the tests' commands with HBase's own client.
 */
public class HbaseNode {
    static final Gson JSON = new Gson();
    static Connection hbase;

    public static void main(String[] arguments) {
        try {
            start(arguments);
        } catch (Throwable failure) {
            // The servers' threads would keep the process alive.
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    static void start(String[] arguments) throws Exception {
        Configuration settings = HBaseConfiguration.create();
        settings.set("hbase.tmp.dir", arguments[0]);
        settings.set("hbase.rootdir", "file://" + arguments[0] + "/data");
        settings.set("hbase.zookeeper.property.clientPort", arguments[2]);
        for (String name : List.of("zookeeper.quorum", "master.hostname", "unsafe.regionserver.hostname",
                "master.ipc.address", "regionserver.ipc.address", "rest.host")) {
            settings.set("hbase." + name, "127.0.0.1");
        }
        for (String server : List.of("master", "regionserver")) {
            settings.setInt("hbase." + server + ".port", 0);
            settings.setInt("hbase." + server + ".info.port", -1);
        }
        settings.set("hbase.rest.port", arguments[1]);
        settings.setInt("hbase.rest.info.port", -1);
        settings.setBoolean("hbase.unsafe.stream.capability.enforce", false);
        settings.set("hbase.wal.provider", "filesystem");
        settings.setInt("hbase.regionserver.handler.count", 3);
        settings.setInt("hbase.regionserver.msginterval", 200);
        settings.setInt("hbase.master.wait.on.regionservers.timeout", 200);
        settings.setInt("hbase.master.wait.on.regionservers.interval", 200);
        settings.setInt("hbase.procedure.remote.dispatcher.delay.msec", 10);
        settings.setInt("hbase.client.pause", 20);
        settings.setInt("hbase.client.keyvalue.maxsize", 1 << 20);
        MiniZooKeeperCluster zookeeper = new MiniZooKeeperCluster(settings);
        zookeeper.addClientPort(Integer.parseInt(arguments[2]));
        zookeeper.startup(new File(arguments[0], "zookeeper"));
        LocalHBaseCluster cluster = new LocalHBaseCluster(settings, 1, 1);
        cluster.startup();
        hbase = ConnectionFactory.createConnection(settings);
        new RESTServer(settings).run();
        HttpServer http = HttpServer.create(new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[3])), 0);
        http.setExecutor(Executors.newCachedThreadPool());
        http.createContext("/", HbaseNode::answer);
        http.start();
    }

    static void answer(HttpExchange exchange) throws IOException {
        String[] words = JSON.fromJson(Bytes.toString(exchange.getRequestBody().readAllBytes()), String[].class);
        int status = 200;
        byte[] body;
        try {
            body = Bytes.toBytes(JSON.toJson(run(words)));
        } catch (Exception failure) {
            status = 500;
            body = Bytes.toBytes(StringUtils.stringifyException(failure));
        }
        exchange.sendResponseHeaders(status, body.length);
        exchange.getResponseBody().write(body);
        exchange.close();
    }

    static Object run(String[] words) throws IOException {
        if (words[0].equals("bytes")) {
            List<String> values = new ArrayList<>();
            for (int at = 1; at < words.length; at += 2) values.add(base64(toBytes(words[at], words[at + 1])));
            return values;
        }
        TableName name = TableName.valueOf(words[1]);
        Map<String, Map<String, String>> rows = new HashMap<>();
        try (Admin admin = hbase.getAdmin(); Table table = hbase.getTable(name)) {
            switch (words[0]) {
                case "create" -> {
                    var families = Arrays.stream(words).skip(2).map(ColumnFamilyDescriptorBuilder::of).toList();
                    admin.createTable(TableDescriptorBuilder.newBuilder(name).setColumnFamilies(families).build());
                }
                case "put" -> table.put(new Put(Bytes.toBytes(words[2]))
                    .addColumn(Bytes.toBytes(words[3]), Bytes.toBytes(words[4]), Long.parseLong(words[6]), Bytes.toBytes(words[5])));
                default -> {
                    if (!admin.tableExists(name)) break;
                    for (Result row : table.getScanner(new Scan())) {
                        var cells = rows.computeIfAbsent(base64(row.getRow()), key -> new HashMap<>());
                        row.listCells().forEach(it -> cells.put(name(it), base64(CellUtil.cloneValue(it))));
                    }
                }
            }
        }
        return rows;
    }

    static byte[] toBytes(String type, String text) {
        return switch (type) {
            case "boolean" -> Bytes.toBytes(Boolean.parseBoolean(text));
            case "byte" -> new byte[] {Byte.parseByte(text)};
            case "short" -> Bytes.toBytes(Short.parseShort(text));
            case "int" -> Bytes.toBytes(Integer.parseInt(text));
            case "long" -> Bytes.toBytes(Long.parseLong(text));
            case "float" -> Bytes.toBytes(Float.parseFloat(text));
            case "double" -> Bytes.toBytes(Double.parseDouble(text));
            case "decimal" -> Bytes.toBytes(new BigDecimal(text));
            default -> Bytes.toBytes(text);
        };
    }

    static String name(Cell cell) {
        return Bytes.toString(CellUtil.cloneFamily(cell)) + ":" + Bytes.toString(CellUtil.cloneQualifier(cell));
    }

    static String base64(byte[] bytes) {
        return Base64.getEncoder().encodeToString(bytes);
    }
}
