//! Telling systemd that a service is ready, and still alive.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Does nothing where no supervisor listens.
pub fn tell(state: &str) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let address = name
        .as_bytes()
        .strip_prefix(b"@")
        .map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name);
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to_addr(state.as_bytes(), &address?)
    });
}
