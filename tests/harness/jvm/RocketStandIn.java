import java.io.DataInputStream;
import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardOpenOption;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.remoting.protocol.RemotingCommand;
import org.apache.rocketmq.remoting.protocol.RequestCode;
import org.apache.rocketmq.remoting.protocol.ResponseCode;
import org.apache.rocketmq.remoting.protocol.route.BrokerData;
import org.apache.rocketmq.remoting.protocol.route.QueueData;
import org.apache.rocketmq.remoting.protocol.route.TopicRouteData;

/**
 * RocketStandIn FOLDER PORT: not a RocketMQ server, but RocketMQ's codecs around one queue in a file. It answers every
 * send with the code and the remark in the file "response". Sends must name their broker, as for a proxy.
 */
public class RocketStandIn {
    static final String BROKER = "broker-a";
    static Path folder;
    static int port;

    public static void main(String[] arguments) throws Exception {
        folder = Path.of(arguments[0]);
        port = Integer.parseInt(arguments[1]);
        var listener = new ServerSocket(port, 50, InetAddress.getLoopbackAddress());
        while (true) {
            Socket socket = listener.accept();
            new Thread(() -> serve(socket)).start();
        }
    }

    static void serve(Socket socket) {
        try (socket) {
            socket.setTcpNoDelay(true);
            var input = new DataInputStream(socket.getInputStream());
            while (true) {
                byte[] frame = new byte[input.readInt()];
                input.readFully(frame);
                var request = RemotingCommand.decode(frame);
                var response = switch (request.getCode()) {
                    case RequestCode.GET_ROUTEINFO_BY_TOPIC -> announce();
                    case RequestCode.SEND_MESSAGE_V2 -> store(request, false);
                    case RequestCode.SEND_BATCH_MESSAGE -> store(request, true);
                    default -> throw new IllegalArgumentException(request.toString());
                };
                response.setOpaque(request.getOpaque());
                socket.getOutputStream().write(response.encode().array());
            }
        } catch (IOException closed) {
            // The client has gone.
        } catch (Exception error) {
            error.printStackTrace();
            System.exit(1);
        }
    }

    static RemotingCommand announce() {
        var queues = new QueueData();
        queues.setBrokerName(BROKER);
        queues.setWriteQueueNums(1);
        queues.setPerm(6);
        var route = new TopicRouteData();
        route.setQueueDatas(List.of(queues));
        route.setBrokerDatas(List.of(new BrokerData("cluster", BROKER, new HashMap<>(Map.of(0L, "127.0.0.1:" + port)))));
        var response = RemotingCommand.createResponseCommand(ResponseCode.SUCCESS, null);
        response.setBody(route.encode());
        return response;
    }

    static synchronized RemotingCommand store(RemotingCommand request, boolean isBatch) throws Exception {
        if (!BROKER.equals(request.getExtFields().get(isBatch ? "bname" : "n"))) {
            return RemotingCommand.createResponseCommand(ResponseCode.VERSION_NOT_SUPPORTED, "Request doesn't have field bname");
        }
        String[] response = Files.readString(folder.resolve("response")).split("\n", 2);
        int code = Integer.parseInt(response[0]);
        // With the codes up to this one, a broker has stored the messages.
        if (code <= ResponseCode.FLUSH_SLAVE_TIMEOUT) {
            var bodies = isBatch
                ? MessageDecoder.decodeMessages(ByteBuffer.wrap(request.getBody())).stream().map(Message::getBody).toList()
                : List.of(request.getBody());
            var lines = bodies.stream().map(Base64.getEncoder()::encodeToString).toList();
            Files.write(folder.resolve("messages"), lines, StandardOpenOption.APPEND);
        }
        return RemotingCommand.createResponseCommand(code, response[1]);
    }
}
