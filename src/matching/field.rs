//! What can be tested of a packet.

use ipnet::IpNet;
use strum::IntoEnumIterator;

use super::{Cgroup, Interval, PROTOCOLS_WITH_PORTS, SetId, Syntax, TCP};

/// A field comes after those that it depends on: addresses after the family, ports after the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr, strum::EnumIter)]
#[strum(serialize_all = "snake_case")]
pub enum Field {
    Family,
    Proto,
    Src,
    Dst,
    /// So many of an IPv6 address's last bits.
    #[strum(disabled)]
    Tail(End, u8),
    /// Whether an address is in a set that others fill.
    #[strum(disabled)]
    In(End, SetId),
    Sport,
    Dport,
    From,
    To,
    Vlan,
    Local,
    Mac,
    Cgroup,
    /// Whether it was sent from that cgroup, or one inside it.
    #[strum(disabled)]
    Within(Cgroup),
    User,
    Dscp,
    Length,
    Tcp,
    ConnBytes,
    Mark,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum End {
    Src,
    Dst,
}

impl End {
    pub fn address(self) -> Field {
        if self == Self::Src { Field::Src } else { Field::Dst }
    }

    fn other(self) -> Self {
        if self == Self::Src { Self::Dst } else { Self::Src }
    }
}

/// What an item of a list asks of its field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lens {
    #[default]
    Whole,
    Tail(u8),
    In(SetId),
    Within(Cgroup),
}

pub struct FieldFacts {
    pub syntax: Syntax,
    pub reach: Reach,
    /// What it becomes in packets that travel the other way.
    pub reverse: Option<Field>,
    /// The key, and its description, for this field or its reverse.
    pub either: Option<(&'static str, &'static str)>,
    /// The only protocols that have it; empty for any.
    pub protocols: &'static [u8],
    /// For editors.
    pub description: &'static str,
}

/// Where a `match` may use a field.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    BothWays,
    /// Both ways, but it can differ between one connection's packets, so the connection's mark cannot tell it.
    EachPacket,
    /// On an uplink; `mirror` turns it around.
    Mirrored,
    /// On an uplink. No download shows it, so `mirror` keeps the class in the connection's mark.
    Carried,
    DownlinkOnly,
    /// Nowhere; it only describes a packet.
    Described,
}

impl Field {
    /// Those with a key of their own.
    pub fn all() -> impl DoubleEndedIterator<Item = Self> {
        Self::iter()
    }

    pub fn name(self) -> &'static str {
        self.keyed().0.into()
    }

    /// The field whose key stands for this one too, and how.
    pub fn keyed(self) -> (Self, Lens) {
        match self {
            Self::Tail(end, bits) => (end.address(), Lens::Tail(bits)),
            Self::In(end, set) => (end.address(), Lens::In(set)),
            Self::Within(cgroup) => (Self::Cgroup, Lens::Within(cgroup)),
            _ => (self, Lens::Whole),
        }
    }

    pub fn through(self, lens: Lens) -> Self {
        let end = if self == Self::Src { End::Src } else { End::Dst };
        match lens {
            Lens::Whole => self,
            Lens::Tail(bits) => Self::Tail(end, bits),
            Lens::In(set) => Self::In(end, set),
            Lens::Within(cgroup) => Self::Within(cgroup),
        }
    }

    /// Inlined, so that asking for one fact does not build them all.
    #[inline(always)]
    pub fn facts(self) -> FieldFacts {
        use Reach::{BothWays, Carried, Described, DownlinkOnly, EachPacket, Mirrored};
        let plain = |syntax, reach, description| FieldFacts {
            syntax,
            reach,
            reverse: None,
            either: None,
            protocols: &[],
            description,
        };
        let address = |reverse, description| FieldFacts {
            reverse: Some(reverse),
            ..plain(Syntax::Address, BothWays, description)
        };
        let port = |reverse, description| FieldFacts {
            reverse: Some(reverse),
            protocols: &PROTOCOLS_WITH_PORTS,
            ..plain(Syntax::Port, BothWays, description)
        };
        let interface = |reverse, reach, description| FieldFacts {
            reverse: Some(reverse),
            ..plain(Syntax::Interface, reach, description)
        };
        match self {
            Self::Family => plain(Syntax::Family, BothWays, "The IP version."),
            Self::Proto => plain(Syntax::Proto, BothWays, "The protocol, by name or number."),
            Self::Src => address(Self::Dst, "The source address, prefix, range, IPv6 host part or set."),
            Self::Dst => FieldFacts {
                either: Some(("host", "An address, prefix, range, IPv6 host part or set at either end.")),
                ..address(Self::Src, "The destination address, prefix, range, IPv6 host part or set.")
            },
            Self::Tail(end, bits) => address(Self::Tail(end.other(), bits), ""),
            Self::In(end, set) => FieldFacts { syntax: Syntax::Switch, ..address(Self::In(end.other(), set), "") },
            Self::Sport => port(Self::Dport, "The source port: a number, a range or a service."),
            Self::Dport => FieldFacts {
                either: Some(("port", "A port at either end.")),
                ..port(Self::Sport, "The destination port: a number, a range or a service.")
            },
            Self::From => interface(Self::To, Mirrored, "The interface that the packet came in by."),
            Self::To => interface(Self::From, DownlinkOnly, "The interface that a download leaves by."),
            Self::Vlan => plain(Syntax::Vlan, EachPacket, "The frame's outer tag, or {outer: 200, inner: 5}."),
            Self::Local => plain(Syntax::Switch, BothWays, "Sent by, or to, this machine; false for forwarded."),
            Self::Mac => plain(Syntax::Mac, Carried, "The LAN device that sent it."),
            Self::Cgroup | Self::Within(_) => plain(Syntax::Cgroup, Carried, "The cgroup of locally sent traffic."),
            Self::User => plain(Syntax::User, Carried, "The owner of locally sent traffic."),
            Self::Dscp => plain(Syntax::Dscp, EachPacket, "The DSCP, by name or number."),
            Self::Length => plain(Syntax::Length, EachPacket, "The IP length, such as 64 or 0-128."),
            Self::Tcp => FieldFacts {
                protocols: &[TCP],
                ..plain(Syntax::Tcp, EachPacket, "A first or last packet, or a bare acknowledgement.")
            },
            Self::ConnBytes => plain(Syntax::AtLeast, BothWays, "The connection has carried at least this much."),
            Self::Mark => plain(Syntax::Mark, Described, "The mark that your own firewall set."),
        }
    }

    pub fn syntax(self) -> Syntax {
        self.facts().syntax
    }

    /// Whether only this machine's own uploads have it.
    pub fn is_of_socket(self) -> bool {
        matches!(self, Self::Within(_) | Self::User)
    }

    pub fn reversed(self) -> Self {
        self.facts().reverse.unwrap_or(self)
    }

    /// The values of a field that no packet of its protocols lacks.
    pub fn domain(self, family: Option<Family>) -> Option<Interval> {
        if let Self::Tail(_, bits) = self {
            return Some((0, u128::MAX >> (128 - bits)));
        }
        match self.syntax() {
            Syntax::Family | Syntax::Switch => Some((0, 1)),
            Syntax::Proto => Some((1, 255)),
            Syntax::Address => Some((0, u128::MAX >> (128 - family?.address_bits()))),
            Syntax::Port => Some((0, 65_535)),
            Syntax::Dscp => Some((0, 63)),
            Syntax::Length => Some((family.unwrap_or(Family::V4).header_length().into(), 65_535)),
            Syntax::Tcp => Some((TcpKind::Data as u128, TcpKind::Rst as u128)),
            Syntax::Interface
            | Syntax::Vlan
            | Syntax::Mac
            | Syntax::Cgroup
            | Syntax::User
            | Syntax::AtLeast
            | Syntax::Mark => None,
        }
    }
}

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
        self.pick("ipv4", "ipv6")
    }

    pub fn icmp(self) -> u8 {
        self.pick(1, 58)
    }

    pub fn header_length(self) -> u16 {
        self.pick(20, 40)
    }

    pub fn address_bits(self) -> u8 {
        self.pick(32, 128)
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TcpKind {
    /// None of the others.
    Data,
    /// Without ACK.
    Syn,
    SynAck,
    /// ACK is set, SYN, FIN and RST are not, and there is no payload.
    Ack,
    Fin,
    Rst,
}

impl TcpKind {
    /// What a policy's `syn` takes.
    pub const ANY_SYN: Interval = (Self::Syn as u128, Self::SynAck as u128);
    /// The kinds that flags alone tell: each with the flags that are tested, and those that are set.
    pub const BY_FLAGS: [(Interval, u8, u8); 5] = [
        (Self::ANY_SYN, 0x02, 0x02),
        (Self::Syn.alone(), 0x12, 0x02),
        (Self::SynAck.alone(), 0x12, 0x12),
        (Self::Fin.alone(), 0x07, 0x01),
        (Self::Rst.alone(), 0x06, 0x04),
    ];

    pub const fn alone(self) -> Interval {
        (self as u128, self as u128)
    }
}
