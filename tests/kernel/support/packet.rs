//! IP packets built byte by byte, with checksums that connection tracking accepts.

use std::net::{IpAddr, SocketAddr};

pub const ICMP: u8 = 1;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const ICMPV6: u8 = 58;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;

pub const ETHERNET_HEADER: usize = 14;

#[derive(Clone, Debug)]
pub struct Packet {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub protocol: u8,
    tcp_flags: u8,
    tcp_option_bytes: usize,
    tos: u8,
    payload: usize,
}

impl Packet {
    /// The ports start the header of any protocol but ICMP.
    pub fn new(protocol: u8, from: impl Into<SocketAddr>, to: impl Into<SocketAddr>) -> Self {
        Self {
            source: from.into(),
            destination: to.into(),
            protocol,
            tcp_flags: 0,
            tcp_option_bytes: 0,
            tos: 0,
            payload: 0,
        }
    }

    pub fn udp(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>) -> Self {
        Self::new(UDP, from, to)
    }

    pub fn tcp(from: impl Into<SocketAddr>, to: impl Into<SocketAddr>, flags: u8) -> Self {
        Self { tcp_flags: flags, ..Self::new(TCP, from, to) }
    }

    pub fn echo_request(from: IpAddr, to: IpAddr) -> Self {
        Self::new(if to.is_ipv4() { ICMP } else { ICMPV6 }, (from, 0), (to, 0))
    }

    /// The whole byte: DSCP in the upper six bits, ECN in the lower two.
    pub fn tos(self, tos: u8) -> Self {
        Self { tos, ..self }
    }

    /// Pads the TCP header with this many bytes of options, a multiple of four.
    pub fn tcp_options(self, bytes: usize) -> Self {
        Self { tcp_option_bytes: bytes, ..self }
    }

    pub fn payload(self, payload: usize) -> Self {
        Self { payload, ..self }
    }

    /// Sets the payload that gives this length, the IP header included.
    pub fn ip_length(self, length: usize) -> Self {
        let headers = self.bytes().len() - self.payload;
        self.payload(length - headers)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let addresses = [octets(self.source.ip()), octets(self.destination.ip())].concat();
        let segment = self.segment(&addresses);
        let header = if self.source.is_ipv4() {
            let [high, low] = (20 + segment.len() as u16).to_be_bytes();
            let fields = [0x45, self.tos, high, low, 0, 0, 0, 0, 64, self.protocol, 0, 0];
            // The kernel fills in this header's checksum.
            fields.to_vec()
        } else {
            let [high, low] = (segment.len() as u16).to_be_bytes();
            let (upper, lower) = (self.tos >> 4, self.tos << 4);
            vec![0x60 | upper, lower, 0, 0, high, low, self.protocol, 64]
        };
        [header, addresses, segment].concat()
    }

    fn segment(&self, addresses: &[u8]) -> Vec<u8> {
        let ports = [self.source.port(), self.destination.port()];
        let mut segment = ports.map(u16::to_be_bytes).concat();
        let checksum_at = match self.protocol {
            TCP => {
                let words = 5 + self.tcp_option_bytes as u8 / 4;
                segment.extend([0, 0, 0, 1, 0, 0, 0, 1]);
                segment.extend([words << 4, self.tcp_flags, 0xff, 0xff, 0, 0, 0, 0]);
                segment.extend(vec![1; self.tcp_option_bytes]);
                Some(16)
            }
            UDP => {
                segment.extend((8 + self.payload as u16).to_be_bytes());
                segment.extend([0, 0]);
                Some(6)
            }
            ICMP | ICMPV6 => {
                let echo_request = if self.protocol == ICMP { 8 } else { 128 };
                segment = vec![echo_request, 0, 0, 0, 0, 1, 0, 1];
                Some(2)
            }
            _ => {
                segment.resize(16, 0);
                None
            }
        };
        segment.resize(segment.len() + self.payload, 0);

        if let Some(at) = checksum_at {
            let [high, low] = (segment.len() as u16).to_be_bytes();
            let pseudo_header = match self.protocol {
                ICMP => Vec::new(),
                protocol => [addresses, &[0, protocol, high, low]].concat(),
            };
            let sum = checksum(&[&pseudo_header[..], &segment].concat());
            segment[at..at + 2].copy_from_slice(&sum.to_be_bytes());
        }
        segment
    }
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    }
}

fn checksum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let sum: u32 = bytes.chunks(2).map(word).sum();
    // Never zero, which UDP reads as "no checksum".
    0xffff - (sum % 0xffff) as u16
}
