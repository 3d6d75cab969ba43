import ch.qos.logback.classic.Level;
import ch.qos.logback.classic.Logger;
import com.alibaba.otter.canal.client.CanalConnector;
import com.alibaba.otter.canal.client.CanalConnectors;
import com.alibaba.otter.canal.protocol.CanalEntry;
import com.alibaba.otter.canal.protocol.Message;
import com.alibaba.otter.canal.protocol.exception.CanalClientException;
import java.net.InetSocketAddress;
import java.util.concurrent.TimeUnit;
import org.slf4j.LoggerFactory;

/**
 * The usual loop around Canal's client. Arguments: host, port, destination, password, filter. For the cluster client,
 * the first two are ZooKeeper's address and the word "zookeeper".
 */
public class CanalConsumer {
    public static void main(String[] args) throws Exception {
        // ZooKeeper's client logs each packet otherwise.
        ((Logger) LoggerFactory.getLogger(Logger.ROOT_LOGGER_NAME)).setLevel(Level.WARN);
        boolean isCluster = args[1].equals("zookeeper");
        while (true) {
            CanalConnector connector = isCluster
                ? CanalConnectors.newClusterConnector(args[0], args[2], args[2], args[3])
                : CanalConnectors.newSingleConnector(
                    new InetSocketAddress(args[0], Integer.parseInt(args[1])), args[2], args[2], args[3]);
            try {
                connector.connect();
                connector.subscribe(args[4]);
                System.out.println("connected");
                while (true) {
                    Message message = connector.getWithoutAck(4, 50L, TimeUnit.MILLISECONDS);
                    for (CanalEntry.Entry entry : message.getEntries()) {
                        print(entry);
                    }
                    connector.ack(message.getId());
                }
            } catch (CanalClientException error) {
                System.out.println("failed: " + error.getMessage());
                connector.disconnect();
                Thread.sleep(100);
            }
        }
    }

    static void print(CanalEntry.Entry entry) throws Exception {
        if (entry.getEntryType() == CanalEntry.EntryType.ROWDATA) {
            String table = entry.getHeader().getSchemaName() + "." + entry.getHeader().getTableName();
            for (CanalEntry.RowData row : CanalEntry.RowChange.parseFrom(entry.getStoreValue()).getRowDatasList()) {
                System.out.println("row " + table + " " + row.getAfterColumns(0).getValue() + " "
                    + row.getAfterColumns(1).getValue());
            }
        }
    }
}
