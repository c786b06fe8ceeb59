//! Downloads and shared budgets, which are both shaped on an ifb.

mod figures;
mod marks;
mod redirect;
mod shared;
mod wireguard;

use crate::support::*;
use std::net::{SocketAddr, UdpSocket};

/// Sends one datagram, which must arrive, and returns the sender's address as the receiver saw it.
#[track_caller]
fn deliver(from: &UdpSocket, to: impl Into<SocketAddr>, receiver: &UdpSocket) -> SocketAddr {
    let to = to.into();
    receiver.set_read_timeout(Some(seconds(2.0))).unwrap();
    from.send_to(b"?", to).unwrap();
    let Ok((_, sender)) = receiver.recv_from(&mut [0]) else { panic!("lost a datagram to {to}") };
    sender
}
