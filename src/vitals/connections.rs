//! Tells whether the pod is talking to another host. All its containers share one network namespace,
//! so the sidecar sees the app's sockets. The tables are in proc_net(5).

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufRead, BufReader},
};

const ESTABLISHED: &str = "01";
const LISTEN: &str = "0A";

/// Whether the pod has an established TCP connection that it opened to another host. This blocks.
pub(crate) fn has_outbound_connection() -> io::Result<bool> {
    // There is no second table where IPv6 is switched off.
    let tables = [Some(File::open("/proc/net/tcp")?), File::open("/proc/net/tcp6").ok()];
    find_outbound(tables.into_iter().flatten().flat_map(|table| BufReader::new(table).lines()))
}

/// The table does not say who opened a connection, but one that we accepted has a listener's port.
fn find_outbound(lines: impl Iterator<Item = io::Result<String>>) -> io::Result<bool> {
    let (mut listening, mut connected) = (HashSet::new(), HashSet::new());
    for line in lines {
        let line = line?;
        let fields = Vec::from_iter(line.split([' ', ':']).filter(|it| !it.is_empty()).take(6));
        match fields[..] {
            [_, _, port, _, _, LISTEN] => listening.insert(port.to_owned()),
            [_, own, port, peer, _, ESTABLISHED] if peer != own && !is_loopback(peer) => {
                connected.insert(port.to_owned())
            }
            _ => false,
        };
    }
    Ok(!connected.is_subset(&listening))
}

/// An address is in hex, as words of 32 bits in the machine's byte order. For IPv6's own loopback
/// address, both ends are the same.
fn is_loopback(address: &str) -> bool {
    let word = |at: usize| u32::from_str_radix(address.get(at..at + 8)?, 16).ok();
    let bytes = Vec::from_iter((0..4).filter_map(|n| word(n * 8)).flat_map(u32::to_ne_bytes));
    matches!(bytes[..], [127, _, _, _] | [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 255, 255, 127, _, _, _])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_established_connection_that_the_pod_opened_to_another_host_counts() {
        let (pod, other, mapped) = ("0500580A", "0900580A", "0000000000000000FFFF0000");
        for (socket, counts) in [
            (format!("{pod}:C350 {other}:1538 01"), true),
            (format!("{mapped}{pod}:C350 {mapped}{other}:1538 01"), true),
            (format!("{pod}:C350 {other}:1538 06"), false),
            (format!("{pod}:1F90 {other}:C350 01"), false),
            (format!("{pod}:C350 {pod}:1538 01"), false),
            ("0100007F:C350 0200007F:1538 01".into(), false),
            (format!("{mapped}0100007F:C350 {mapped}0200007F:1538 01"), false),
        ] {
            let lines = [
                "  sl  local_address rem_address   st tx_queue".into(),
                format!("   0: {socket} 00000000:00000000"),
                format!("   1: {0}:1F90 {0}:0000 0A 00000000:00000000", "0".repeat(32)),
            ];
            assert_eq!(find_outbound(lines.into_iter().map(Ok)).unwrap(), counts, "{socket}");
        }
    }
}
