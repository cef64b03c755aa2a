import com.sun.net.httpserver.HttpServer;
import java.net.InetSocketAddress;

/** A service with one request thread, which the tests can overload or deadlock. */
public class Shop {
    static final Object orders = new Object(), stock = new Object();

    public static void main(String[] arguments) throws Exception {
        HttpServer server = HttpServer.create(new InetSocketAddress(8080), 100);
        server.createContext("/", exchange -> {
            String[] path = exchange.getRequestURI().getPath().split("/");
            synchronized (orders) {
                exchange.sendResponseHeaders(200, -1);
                exchange.close();
            }
            if (path[1].equals("work")) {
                long end = System.nanoTime() + Long.parseLong(path[2]) * 1_000_000_000;
                while (System.nanoTime() < end) {}
            } else if (path[1].equals("deadlock")) {
                new Thread(() -> lockBoth(orders, stock), "checkout").start();
                new Thread(() -> lockBoth(stock, orders), "restock").start();
            }
        });
        server.start();
    }

    static void lockBoth(Object first, Object second) {
        while (true) {
            synchronized (first) {
                java.util.concurrent.locks.LockSupport.parkNanos(100_000_000);
                synchronized (second) {}
            }
        }
    }
}
