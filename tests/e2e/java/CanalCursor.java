import com.alibaba.otter.canal.common.zookeeper.ZkClientx;
import com.alibaba.otter.canal.meta.ZooKeeperMetaManager;
import com.alibaba.otter.canal.protocol.ClientIdentity;
import com.alibaba.otter.canal.protocol.position.EntryPosition;
import com.alibaba.otter.canal.protocol.position.LogIdentity;
import com.alibaba.otter.canal.protocol.position.LogPosition;
import java.net.InetSocketAddress;

/** Stores a cursor as Canal's server does. Arguments: ZooKeeper, destination, filter, source's port, file, offset. */
public class CanalCursor {
    public static void main(String[] args) {
        ZooKeeperMetaManager manager = new ZooKeeperMetaManager();
        manager.setZkClientx(ZkClientx.getZkClient(args[0]));
        manager.start();
        ClientIdentity client = new ClientIdentity(args[1], (short) 1001, args[2]);
        manager.subscribe(client);
        LogPosition position = new LogPosition();
        position.setIdentity(new LogIdentity(new InetSocketAddress("127.0.0.1", Integer.parseInt(args[3])), -1L));
        position.setPostion(new EntryPosition(args[4], Long.parseLong(args[5]), 0L));
        manager.updateCursor(client, position);
        System.exit(0);
    }
}
