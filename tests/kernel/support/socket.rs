//! The socket calls that the standard library lacks.

use super::seconds;
use socket2::{Domain, SockRef, Socket, Type};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

/// A raw socket, dressed as a `UdpSocket` for that type's `send_to` and `recv`.
pub fn open_raw(domain: i32, protocol: i32) -> UdpSocket {
    let socket = Socket::new(domain.into(), libc::SOCK_RAW.into(), Some(protocol.into()));
    socket.expect("a raw socket").into()
}

pub fn connect_from(from: IpAddr, to: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(from, 0).into()).unwrap();
    let connected = socket.connect_timeout(&to.into(), seconds(20.0));
    connected.unwrap_or_else(|error| panic!("connecting to {to}: {error}"));
    socket.into()
}

pub fn reset_on_close(stream: &TcpStream) {
    let no_wait = Some(Duration::ZERO);
    SockRef::from(stream).set_linger(no_wait).unwrap();
}

pub fn set_option(socket: &impl AsRawFd, level: i32, name: i32, value: i32) {
    let (descriptor, length) = (socket.as_raw_fd(), size_of_val(&value) as u32);
    // SAFETY: the pointer and the length describe `value`.
    let result = unsafe { libc::setsockopt(descriptor, level, name, (&raw const value).cast(), length) };
    nix::errno::Errno::result(result).expect("setsockopt");
}

/// So large that the socket itself never drops a test's packets.
pub fn enlarge_buffers(socket: &impl AsRawFd) {
    for buffer in [libc::SO_RCVBUFFORCE, libc::SO_SNDBUFFORCE] {
        set_option(socket, libc::SOL_SOCKET, buffer, 256 << 20);
    }
}

/// As `ip link set lo up` in the calling thread's namespace.
pub fn raise_loopback() {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None).unwrap();
    // SAFETY: all zeroes is a valid request, and this call only reads it.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = libc::IFF_UP as i16;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request)
    };
    nix::errno::Errno::result(result).expect("raising lo");
}
