import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.security.KeyStore;
import java.security.cert.CertificateFactory;

/** Copies the certificates of a PEM file into a Java trust store: PEM_FILE STORE PASSWORD. */
public class TrustStore {
    public static void main(String[] arguments) throws Exception {
        var store = KeyStore.getInstance("PKCS12");
        store.load(null, null);
        try (var pem = new FileInputStream(arguments[0]);
             var out = new FileOutputStream(arguments[1])) {
            for (var certificate : CertificateFactory.getInstance("X.509").generateCertificates(pem)) {
                store.setCertificateEntry("certificate" + store.size(), certificate);
            }
            store.store(out, arguments[2].toCharArray());
        }
    }
}
