import com.alibaba.otter.canal.common.AbstractCanalLifeCycle;
import com.alibaba.otter.canal.filter.aviater.AviaterRegexFilter;
import com.alibaba.otter.canal.parse.inbound.mysql.MysqlEventParser;
import com.alibaba.otter.canal.parse.inbound.mysql.tsdb.DatabaseTableMeta;
import com.alibaba.otter.canal.parse.inbound.mysql.tsdb.TableMetaTSDB;
import com.alibaba.otter.canal.parse.inbound.mysql.tsdb.TableMetaTSDBFactory;
import com.alibaba.otter.canal.parse.inbound.mysql.tsdb.dao.MetaHistoryDAO;
import com.alibaba.otter.canal.parse.inbound.mysql.tsdb.dao.MetaHistoryDO;
import com.alibaba.otter.canal.parse.inbound.mysql.tsdb.dao.MetaSnapshotDAO;
import com.alibaba.otter.canal.parse.inbound.mysql.tsdb.dao.MetaSnapshotDO;
import com.alibaba.otter.canal.parse.index.MemoryLogPositionManager;
import com.alibaba.otter.canal.parse.support.AuthenticationInfo;
import com.alibaba.otter.canal.protocol.CanalEntry;
import com.alibaba.otter.canal.sink.CanalEventSink;
import com.google.protobuf.InvalidProtocolBufferException;
import java.net.InetSocketAddress;
import java.util.List;

/** The part of Canal's server that talks to MySQL. Arguments: host, port, user, password, whether tsdb is on. */
public class CanalParser extends AbstractCanalLifeCycle implements CanalEventSink<List<CanalEntry.Entry>> {
    public static void main(String[] args) throws Exception {
        MysqlEventParser parser = new MysqlEventParser();
        parser.setDestination("example");
        parser.setSlaveId(5401);
        parser.setParallel(false);
        parser.setMasterInfo(
            new AuthenticationInfo(new InetSocketAddress(args[0], Integer.parseInt(args[1])), args[2], args[3]));
        parser.setEventFilter(new AviaterRegexFilter(".*\\..*"));
        parser.setEventBlackFilter(new AviaterRegexFilter("", false));
        MemoryLogPositionManager positions = new MemoryLogPositionManager();
        positions.start();
        parser.setLogPositionManager(positions);
        parser.setEventSink(new CanalParser());
        parser.setTableMetaTSDBFactory(new UnsavedHistory());
        parser.setTsdbJdbcUrl("");
        parser.setTsdbJdbcUserName("");
        parser.setTsdbJdbcPassword("");
        parser.setEnableTsdb(Boolean.parseBoolean(args[4]));
        parser.start();
        Thread.currentThread().join();
    }

    public boolean sink(List<CanalEntry.Entry> entries, InetSocketAddress source, String destination) {
        for (CanalEntry.Entry entry : entries) {
            if (entry.getEntryType() == CanalEntry.EntryType.ROWDATA) {
                for (CanalEntry.RowData row : rows(entry)) {
                    StringBuilder line = new StringBuilder("row " + entry.getHeader().getSchemaName());
                    row.getAfterColumnsList().forEach(column -> line.append(
                        " " + column.getName() + (column.getIsKey() ? "*=" : "=") + column.getValue()));
                    System.out.println(line);
                }
            }
        }
        return true;
    }

    public void interrupt() {}

    static List<CanalEntry.RowData> rows(CanalEntry.Entry entry) {
        try {
            return CanalEntry.RowChange.parseFrom(entry.getStoreValue()).getRowDatasList();
        } catch (InvalidProtocolBufferException error) {
            throw new IllegalStateException(error);
        }
    }

    /** Canal's own history of tables, without the database under it. */
    static class UnsavedHistory implements TableMetaTSDBFactory {
        public TableMetaTSDB build(String destination, String springXml) {
            DatabaseTableMeta history = new DatabaseTableMeta();
            history.setMetaHistoryDAO(new MetaHistoryDAO() {
                public Long insert(MetaHistoryDO statement) {
                    return 1L;
                }

                public List<MetaHistoryDO> findByTimestamp(String destination, Long from, Long to) {
                    return List.of();
                }
            });
            history.setMetaSnapshotDAO(new MetaSnapshotDAO() {
                public Long insert(MetaSnapshotDO snapshot) {
                    return 1L;
                }

                public MetaSnapshotDO findByTimestamp(String destination, Long time) {
                    return null;
                }
            });
            return history;
        }

        public void destory(String destination) {}
    }
}
