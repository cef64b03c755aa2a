//! Who is at the other end of a connection.

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
};

use axum::http::request::Parts;

#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// `None` on the control socket.
    pub address: Option<IpAddr>,
    pub has_control: bool,
}

impl Caller {
    pub const ON_SOCKET: Self = Self { address: None, has_control: true };

    /// Both ends must be loopback, because a mesh delivers outside traffic *from* loopback.
    pub fn on_port(
        allows_loopback_control: bool,
        peer: SocketAddr,
        local: impl FnOnce() -> io::Result<SocketAddr>,
    ) -> Self {
        // On a dual-stack listener, 127.0.0.1 is ::ffff:127.0.0.1.
        let is_loopback = |end: SocketAddr| end.ip().to_canonical().is_loopback();
        Self {
            address: Some(peer.ip().to_canonical()),
            has_control: allows_loopback_control
                && is_loopback(peer)
                && local().is_ok_and(is_loopback),
        }
    }

    /// The connection has put this among the request's extensions.
    pub fn of(head: &Parts) -> Self {
        head.extensions.get().copied().unwrap_or(Self { address: None, has_control: false })
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.address {
            Some(address) => address.fmt(f),
            None => f.write_str("the control socket"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn has_control(loopback_control: bool, peer: &str, local: &str) -> bool {
        let end = |ip: &str| SocketAddr::new(ip.parse().unwrap(), 7311);
        Caller::on_port(loopback_control, end(peer), || Ok(end(local))).has_control
    }

    #[test]
    fn control_needs_loopback_at_both_ends() {
        assert!(has_control(true, "127.0.0.1", "127.0.0.1"));
        assert!(has_control(true, "::1", "::1"));
        assert!(has_control(true, "::ffff:127.0.0.1", "::ffff:127.0.0.1"));
        assert!(!has_control(true, "127.0.0.6", "10.0.3.7"), "a mesh's inbound traffic");
        assert!(!has_control(true, "::ffff:127.0.0.6", "::ffff:10.0.3.7"));
        assert!(!has_control(true, "10.0.3.8", "127.0.0.1"));
        assert!(!has_control(false, "127.0.0.1", "127.0.0.1"));
    }
}
