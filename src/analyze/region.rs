//! Sets of packets as boxes: each key of a packet is an axis of numbers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::classify::{self, Condition};
use crate::policy::{Family, Packet, Proto, Range, TcpKind};

/// Both ends are included.
pub type Interval = (u128, u128);

/// On `From`, `To`, `User`, `Tcp` and `Mark`, zero stands for none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Axis {
    Src,
    Dst,
    Family,
    Proto,
    Dport,
    Sport,
    From,
    To,
    User,
    Dscp,
    Length,
    Tcp,
    ConnBytes,
    Mark,
}

const AXES: usize = Axis::Mark as usize + 1;
const TCP_KINDS: [TcpKind; 2] = [TcpKind::Syn, TcpKind::Ack];

/// The packets that a test takes: on each axis that it looks at, sorted intervals.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Bounds(pub Vec<(Axis, Vec<Interval>)>);

impl Bounds {
    /// `interfaces` are sorted, and hold every name that any test uses.
    pub fn of(condition: Condition, interfaces: &[&str]) -> Self {
        let point = |value: u128| vec![(value, value)];
        let case = match condition {
            Condition::Case(_, case) => case,
            Condition::Marked(mark) => return Self(vec![(Axis::Mark, point(mark.into()))]),
            Condition::Always => return Self::default(),
        };
        let number = |address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        let network = |network: IpNet| vec![(number(network.network()), number(network.broadcast()))];
        let ranges = |ranges: &[Range]| ranges.iter().map(|range| (range.low.into(), range.high.into())).collect();
        let interface = |name: &String| point(interfaces.partition_point(|other| *other <= name.as_str()) as u128);
        let axes = [
            (Axis::Family, case.family.map(|family| point(family as u128))),
            (Axis::Src, case.src.map(network)),
            (Axis::Dst, case.dst.map(network)),
            (Axis::Proto, case.proto.map(|proto| point(proto.into()))),
            (Axis::Dport, Some(ranges(&case.dport))),
            (Axis::Sport, Some(ranges(&case.sport))),
            (Axis::From, case.from.as_ref().map(interface)),
            (Axis::To, case.to.as_ref().map(interface)),
            (Axis::User, case.user.map(|user| point(u128::from(user) + 1))),
            (Axis::Dscp, case.dscp.map(|dscp| point(dscp.into()))),
            (Axis::Length, Some(ranges(case.length.as_slice()))),
            (Axis::Tcp, case.tcp.map(|kind| point(kind as u128 + 1))),
            (Axis::ConnBytes, case.conn_bytes.map(|bytes| vec![(bytes.into(), u128::MAX)])),
        ];
        let tested =
            |(axis, intervals): (Axis, Option<Vec<Interval>>)| Some((axis, intervals.filter(|all| !all.is_empty())?));
        Self(axes.into_iter().filter_map(tested).collect())
    }

    fn tests(&self, axis: Axis) -> bool {
        self.0.iter().any(|(own, _)| *own == axis)
    }
}

#[derive(Clone, Copy)]
pub struct Region(pub [Interval; AXES]);

impl Region {
    pub fn whole(family: Family) -> Self {
        let mut region = Self([(0, u128::MAX); AXES]);
        let addresses = (0, if family == Family::V4 { u32::MAX.into() } else { u128::MAX });
        let limits = [
            (Axis::Family, (family as u128, family as u128)),
            (Axis::Src, addresses),
            (Axis::Dst, addresses),
            (Axis::Proto, (1, 255)),
            (Axis::Sport, (0, 65_535)),
            (Axis::Dport, (0, 65_535)),
            (Axis::Dscp, (0, 63)),
            (Axis::Length, (family.header_length().into(), 65_535)),
            (Axis::Tcp, (0, TCP_KINDS.len() as u128)),
        ];
        limits.into_iter().for_each(|(axis, interval)| region.0[axis as usize] = interval);
        region
    }

    pub fn on(&self, axis: Axis) -> Interval {
        self.0[axis as usize]
    }

    /// Those of `intervals` that reach into the region.
    pub fn overlapping<'a>(&self, axis: Axis, intervals: &'a [Interval]) -> &'a [Interval] {
        let (low, high) = self.on(axis);
        &intervals[intervals.partition_point(|own| own.1 < low)..intervals.partition_point(|own| own.0 <= high)]
    }

    pub fn meets(&self, bounds: &Bounds) -> bool {
        bounds.0.iter().all(|(axis, intervals)| !self.overlapping(*axis, intervals).is_empty())
    }

    /// The axes on which some of the region lies outside the bounds.
    pub fn open_axes(&self, bounds: &Bounds) -> impl Iterator<Item = Axis> {
        let is_open = |axis, intervals| {
            let (low, high) = self.on(axis);
            self.overlapping(axis, intervals).first().is_none_or(|first| first.0 > low || first.1 < high)
        };
        bounds.0.iter().filter(move |(axis, intervals)| is_open(*axis, intervals)).map(|(axis, _)| *axis)
    }

    /// The parts below `cut`, and from it on.
    pub fn split(&self, axis: Axis, cut: u128) -> [Self; 2] {
        let mut halves = [*self; 2];
        halves[0].0[axis as usize].1 = cut - 1;
        halves[1].0[axis as usize].0 = cut;
        halves
    }

    /// A packet that fares as those in the region do, where `winners` are the tests that take them.
    /// It has few keys, since one that is left out satisfies no test. `None` if none can exist.
    pub fn example(&self, winners: [&Bounds; 2], interfaces: &[&str], full_length: u16) -> Option<Packet> {
        let needed = |axis| winners.iter().any(|bounds| bounds.tests(axis)).then(|| self.on(axis));
        let least = |axis| needed(axis).map(|(low, _)| low);
        let family = Family::BOTH[self.on(Axis::Family).0 as usize];
        // The first address of a network is seldom a host's, and no service has port 0.
        let address = |(low, high): Interval| {
            let number = if low < high && low.is_multiple_of(2) { low + 1 } else { low };
            match family {
                Family::V4 => IpAddr::from(Ipv4Addr::from_bits(number as u32)),
                Family::V6 => IpAddr::from(Ipv6Addr::from_bits(number)),
            }
        };
        let port = |(low, high): Interval| low.max(1).min(high) as u16;
        let interface = |number: u128| interfaces[number as usize - 1].to_string();
        let mut packet = Packet {
            proto: least(Axis::Proto)
                .map(|number| if number == family.icmp().into() { Proto::Icmp } else { Proto::Number(number as u8) }),
            src: needed(Axis::Src).map(address),
            dst: needed(Axis::Dst).map(address),
            sport: needed(Axis::Sport).map(port),
            dport: needed(Axis::Dport).map(port),
            from: least(Axis::From).map(interface),
            to: least(Axis::To).map(interface),
            user: least(Axis::User).map(|number| (number - 1) as u32),
            tcp: least(Axis::Tcp).map(|number| Some(TCP_KINDS[number as usize - 1])),
            conn_bytes: least(Axis::ConnBytes).map(|bytes| bytes as u64),
            mark: least(Axis::Mark).map(|mark| mark as u32),
            ..Packet::default()
        };
        let assumed = |packet: &Packet| classify::completed(packet, full_length);
        if assumed(&packet).family != Some(family) || packet == Packet::default() {
            packet.family = Some(family);
        }
        let (shortest, longest) = self.on(Axis::Length);
        let length = assumed(&packet).length.map_or(0, u128::from);
        packet.length =
            Some(length.clamp(shortest, longest)).filter(|fitting| *fitting != length).map(|length| length as u16);
        packet.dscp = Some(self.on(Axis::Dscp).0 as u8).filter(|dscp| *dscp != 0);

        let bare_lengths = u128::from(family.header_length()) + 20..=u128::from(family.header_length()) + 60;
        let is_overgrown_ack = packet.tcp == Some(Some(TcpKind::Ack))
            && packet.length.is_some_and(|length| !bare_lengths.contains(&length.into()));
        (!is_overgrown_ack && (packet.from.is_none() || packet.user.is_none())).then_some(packet)
    }
}
