import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.pulsar.PulsarStandaloneStarter;

/**
 * PulsarNode SETTINGS BOOKIE_PORT: Pulsar's own standalone mode, with its data in the current folder.
 *
 * <p>The broker listens before public/default exists, so this creates the file "ready" when all is done.
 */
public class PulsarNode {
    public static void main(String[] arguments) {
        try {
            new PulsarStandaloneStarter(new String[] {
                "--config", arguments[0], "--bookkeeper-port", arguments[1], "--no-functions-worker", "--no-stream-storage"
            }).start();
            Files.createFile(Path.of("ready"));
        } catch (Throwable failure) {
            failure.printStackTrace();
            // Its threads would keep the process alive.
            Runtime.getRuntime().halt(1);
        }
    }
}
