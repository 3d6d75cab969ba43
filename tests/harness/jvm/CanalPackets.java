import com.alibaba.otter.canal.client.CanalMessageDeserializer;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Base64;

/** Reads one base64 Message packet a line, as Canal's queue clients do, and prints its entries on one line. */
public class CanalPackets {
    public static void main(String[] arguments) throws Exception {
        var packets = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = packets.readLine()) != null; System.out.println()) {
            for (var entry : CanalMessageDeserializer.deserializer(Base64.getDecoder().decode(line)).getEntries()) {
                System.out.print(Base64.getEncoder().encodeToString(entry.toByteArray()) + " ");
            }
        }
    }
}
