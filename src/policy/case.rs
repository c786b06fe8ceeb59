//! One conjunction of tests on a packet: what a `match` entry's lists expand to.

use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(network: IpNet) -> Self {
        if network.addr().is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn name(self) -> &'static str {
        ["ipv4", "ipv6"][self as usize]
    }

    pub fn icmp(self) -> u8 {
        [1, 58][self as usize]
    }

    pub fn header_length(self) -> u16 {
        [20, 40][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum TcpKind {
    /// SYN is set, with or without ACK.
    Syn,
    /// ACK is set, SYN, FIN and RST are not, and there is no payload.
    Ack,
}

/// Ports or lengths, with both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Range {
    pub low: u16,
    pub high: u16,
}

impl Range {
    pub fn contains(self, other: Self) -> bool {
        self.low <= other.low && other.high <= self.high
    }

    /// With `separator` between the ends, if they differ.
    pub fn show(self, separator: char) -> String {
        if self.low == self.high { self.low.to_string() } else { format!("{}{separator}{}", self.low, self.high) }
    }
}

/// A field that is `None` or empty holds for every packet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Case {
    /// Always set beside an address.
    pub family: Option<Family>,
    /// Always set beside ports or `tcp`.
    pub proto: Option<u8>,
    pub src: Option<IpNet>,
    pub dst: Option<IpNet>,
    /// Sorted, and neither overlapping nor adjacent.
    pub sport: Vec<Range>,
    pub dport: Vec<Range>,
    /// The interface that the packet came in by.
    pub from: Option<String>,
    /// The interface that the packet leaves by: `from`, mirrored.
    pub to: Option<String>,
    pub user: Option<u32>,
    pub dscp: Option<u8>,
    pub length: Option<Range>,
    pub tcp: Option<TcpKind>,
    pub conn_bytes: Option<u64>,
}

impl Case {
    /// The same connections, seen in packets that travel the other way.
    pub fn reversed(&self) -> Self {
        let Self { src, dst, sport, dport, from, to, .. } = self.clone();
        Self { src: dst, dst: src, sport: dport, dport: sport, from: to, to: from, ..self.clone() }
    }

    /// The first key that a download cannot be classified by: downloads are queued before the
    /// firewall sees them, so only what holds for a whole connection can choose their class.
    pub fn uplink_only_key(&self) -> Option<&'static str> {
        let keys = [
            ("user", self.user.is_some()),
            ("dscp", self.dscp.is_some()),
            ("length", self.length.is_some()),
            ("tcp", self.tcp.is_some()),
        ];
        keys.into_iter().find(|(_, is_set)| *is_set).map(|(key, _)| key)
    }

    /// Whether every packet that `other` matches is matched by this case.
    pub fn covers(&self, other: &Self) -> bool {
        fn holds<T>(own: &Option<T>, other: &Option<T>, covers: impl Fn(&T, &T) -> bool) -> bool {
            own.as_ref().is_none_or(|own| other.as_ref().is_some_and(|other| covers(own, other)))
        }
        let ports = |own: &[Range], other: &[Range]| {
            own.is_empty()
                || (!other.is_empty() && other.iter().all(|other| own.iter().any(|own| own.contains(*other))))
        };
        holds(&self.family, &other.family, PartialEq::eq)
            && holds(&self.proto, &other.proto, PartialEq::eq)
            && holds(&self.src, &other.src, |own, other| own.contains(other))
            && holds(&self.dst, &other.dst, |own, other| own.contains(other))
            && ports(&self.sport, &other.sport)
            && ports(&self.dport, &other.dport)
            && holds(&self.from, &other.from, PartialEq::eq)
            && holds(&self.to, &other.to, PartialEq::eq)
            && holds(&self.user, &other.user, PartialEq::eq)
            && holds(&self.dscp, &other.dscp, PartialEq::eq)
            && holds(&self.length, &other.length, |own, other| own.contains(*other))
            && holds(&self.tcp, &other.tcp, PartialEq::eq)
            && holds(&self.conn_bytes, &other.conn_bytes, |own, other| own <= other)
    }
}
