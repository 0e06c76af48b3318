import java.io.BufferedInputStream;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.util.zip.ZipEntry;
import java.util.zip.ZipInputStream;

/** Prints the name and size of each member of each archive. Reading a member to its end verifies its CRC. */
public class ReadZip {
    public static void main(String[] paths) throws IOException {
        for (String path : paths) {
            try (ZipInputStream zip = new ZipInputStream(new BufferedInputStream(new FileInputStream(path)))) {
                for (ZipEntry entry; (entry = zip.getNextEntry()) != null; ) {
                    System.out.println(entry.getName() + " " + zip.transferTo(OutputStream.nullOutputStream()));
                }
            }
        }
    }
}
