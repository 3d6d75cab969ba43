import ch.qos.logback.classic.Level;
import ch.qos.logback.classic.Logger;
import com.alibaba.fastjson2.JSON;
import com.alibaba.fastjson2.JSONWriter;
import com.alibaba.otter.canal.connector.core.producer.MQMessageUtils;
import com.alibaba.otter.canal.instance.manager.CanalInstanceWithManager;
import com.alibaba.otter.canal.instance.manager.model.Canal;
import com.alibaba.otter.canal.instance.manager.model.CanalParameter;
import com.alibaba.otter.canal.protocol.ClientIdentity;
import com.alibaba.otter.canal.server.embedded.CanalServerWithEmbedded;
import com.alibaba.otter.canal.server.netty.CanalServerWithNetty;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.Executors;
import java.util.concurrent.ThreadPoolExecutor;
import org.slf4j.LoggerFactory;

/**
 * Canal's server with one instance, from the start of a binlog file.
 *
 * <p>Arguments: HOST PORT USER PASSWORD FILE, and then "tcp PORT" or "flat ROWS WARM RESULT".
 */
public class CanalPeer {
    static final String DESTINATION = "example";

    public static void main(String[] arguments) throws Exception {
        ((Logger) LoggerFactory.getLogger(Logger.ROOT_LOGGER_NAME)).setLevel(Level.WARN);
        boolean isTcp = arguments[5].equals("tcp");
        var server = CanalServerWithEmbedded.instance();
        server.setCanalInstanceGenerator(name -> new CanalInstanceWithManager(settings(arguments, isTcp), ".*\\..*"));
        server.start();
        server.start(DESTINATION);
        if (isTcp) {
            var listener = CanalServerWithNetty.instance();
            listener.setIp(arguments[0]);
            listener.setPort(Integer.parseInt(arguments[6]));
            listener.start();
        } else {
            flatten(server, Integer.parseInt(arguments[6]), Integer.parseInt(arguments[7]), Path.of(arguments[8]));
        }
    }

    static Canal settings(String[] arguments, boolean isTcp) {
        var parameters = new CanalParameter();
        parameters.setDbAddresses(List.of(new InetSocketAddress(arguments[0], Integer.parseInt(arguments[1]))));
        parameters.setDbUsername(arguments[2]);
        parameters.setDbPassword(arguments[3]);
        parameters.setPositions(List.of("{\"journalName\":\"" + arguments[4] + "\",\"position\":4}"));
        parameters.setSlaveId(4343L);
        parameters.setIndexMode(CanalParameter.IndexMode.MEMORY);
        parameters.setDetectingEnable(false);
        parameters.setTsdbEnable(false);
        parameters.setParallel(true);
        // Its launcher also keeps entries serialized only for TCP clients.
        parameters.setMemoryStorageRawEntry(isTcp);
        var canal = new Canal();
        canal.setId(1L);
        canal.setName(DESTINATION);
        canal.setCanalParameter(parameters);
        return canal;
    }

    /** Writes to `result` the rows and the CPU nanoseconds since about row `warm`, and a line for each row. */
    static void flatten(CanalServerWithEmbedded server, int rows, int warm, Path result) throws Exception {
        var client = new ClientIdentity(DESTINATION, (short) 1001, "");
        server.subscribe(client);
        var threads = (ThreadPoolExecutor) Executors.newFixedThreadPool(2);
        var list = new StringBuilder(rows * 24);
        long count = 0, startCount = 0, startNanos = 0;
        while (count < rows) {
            var batch = server.getWithoutAck(client, 1000);
            if (batch.getId() == -1) {
                Thread.sleep(20);
                continue;
            }
            var entries = MQMessageUtils.buildMessageData(batch, threads);
            for (var message : MQMessageUtils.messageConverter(entries, batch.getId())) {
                JSON.toJSONBytes(message, JSONWriter.Feature.WriteNulls);
                for (int row = 0; message.getData() != null && row < message.getData().size(); row++, count++) {
                    list.append(message.getTable()).append(' ').append(message.getType()).append(' ');
                    list.append(message.getData().get(row).get("id")).append('\n');
                }
            }
            server.ack(client, batch.getId());
            if (count <= warm) {
                startCount = count;
                startNanos = cpuNanos();
            }
        }
        var text = (count - startCount) + " " + (cpuNanos() - startNanos) + "\n" + list;
        Files.move(Files.writeString(Path.of(result + ".new"), text), result);
    }

    static long cpuNanos() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
    }
}
