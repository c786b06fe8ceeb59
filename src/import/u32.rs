//! A u32 filter's keys, which are only bits at offsets, as the fields that they stand for.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

use super::rule::Masked;
use super::{cases, iptables};
use crate::model::U32Key;
use crate::policy::{Case, Family, PROTOCOLS_WITH_PORTS, Range, TCP, TcpKind, UDP};

const SYN: u128 = 0x02;
const ACK: u128 = 0x10;

/// The bits that are tested, by their place from the start of the IP header.
struct Bits(BTreeMap<i64, bool>);

impl Bits {
    /// A field's value and mask.
    fn take(&mut self, first_bit: i64, width: i64) -> (u128, u128) {
        (first_bit..first_bit + width).fold((0, 0), |(value, mask), place| {
            let bit = self.0.remove(&place);
            (value << 1 | u128::from(bit == Some(true)), mask << 1 | u128::from(bit.is_some()))
        })
    }

    /// A field of which only the leading bits are tested: its value, and how many they are.
    fn prefix(&mut self, first_bit: i64, width: i64) -> Option<(u128, u32)> {
        let (value, mask) = self.take(first_bit, width);
        let length = mask.count_ones();
        ((mask << (128 - width)).leading_ones() == length).then_some((value, length))
    }

    /// The inner `None` is a field that is not tested.
    fn range(&mut self, byte: i64) -> Option<Option<Range>> {
        let (value, length) = self.prefix(8 * byte, 16)?;
        Some((length > 0).then(|| Range { low: value as u16, high: value as u16 | (0xffff_u32 >> length) as u16 }))
    }

    fn address(&mut self, byte: i64, family: Family) -> Option<Option<IpNet>> {
        let (value, length) = self.prefix(8 * byte, [32, 128][family as usize])?;
        let address: IpAddr =
            if family == Family::V4 { Ipv4Addr::from(value as u32).into() } else { Ipv6Addr::from(value).into() };
        Some(IpNet::new(address, length as u8).ok().filter(|_| length > 0))
    }

    /// Takes a test that ordinary packets pass.
    fn expect(&mut self, first_bit: i64, width: i64, usual: u128) -> Option<()> {
        let (value, mask) = self.take(first_bit, width);
        (usual & mask == value).then_some(())
    }
}

/// `None` where the keys test something that a policy has no key for.
pub fn cases(keys: &[U32Key], family: Family, inexact: &mut Option<&'static str>) -> Option<Vec<Case>> {
    let mut bits = Bits(BTreeMap::new());
    for (key, bit) in keys.iter().flat_map(|key| (0..32).map(move |bit| (key, bit))) {
        let (place, is_set) = (i64::from(key.offset) * 8 + 31 - bit, key.value >> bit & 1 == 1);
        if key.mask >> bit & 1 == 1 && bits.0.insert(place, is_set) == Some(!is_set) {
            return Some(Vec::new());
        }
    }

    let header = i64::from(family.header_length());
    let [tos_bit, length_at, proto_at, src_at, dst_at] = [[8, 2, 9, 12, 16], [4, 4, 6, 8, 24]][family as usize];
    if family == Family::V4 {
        // No options and no fragment: what makes the offsets of the ports right.
        bits.expect(0, 8, 0x45)?;
        bits.expect(50, 14, 0)?;
    } else {
        bits.expect(0, 4, 6)?;
    }
    let ((tos, tos_mask), (proto, proto_mask)) = (bits.take(tos_bit, 8), bits.take(8 * proto_at, 8));
    // IPv6's length field leaves the header out.
    let uncounted = if family == Family::V4 { 0 } else { header as u16 };
    let length = bits.range(length_at)?;
    let mut case = Case {
        src: bits.address(src_at, family)?,
        dst: bits.address(dst_at, family)?,
        sport: Vec::from_iter(bits.range(header)?),
        dport: Vec::from_iter(bits.range(header + 2)?),
        length: length.map(|Range { low, high }| Range {
            low: low.saturating_add(uncounted),
            high: high.saturating_add(uncounted),
        }),
        ..cases::of_family(family)
    };
    case.tcp = match bits.take(8 * (header + 13), 8) {
        (_, 0) => None,
        (SYN, SYN) => Some(TcpKind::Syn),
        (ACK, _) if length.is_some_and(|length| length.high < 128) => {
            *inexact = Some(iptables::ACK_IS_NEAREST);
            Some(TcpKind::Ack)
        }
        _ => return None,
    };

    let has_ports = !(case.sport.is_empty() && case.dport.is_empty());
    let protos = match (proto_mask, proto as u8) {
        (0xff, TCP) | (0, _) if case.tcp.is_some() => vec![Some(TCP)],
        (0, _) if has_ports => vec![Some(TCP), Some(UDP)],
        (0, _) => vec![None],
        (0xff, proto) if proto != 0 && case.tcp.is_none() && (!has_ports || PROTOCOLS_WITH_PORTS.contains(&proto)) => {
            vec![Some(proto)]
        }
        _ => return None,
    };
    let by_proto: Vec<Case> = protos.into_iter().map(|proto| Case { proto, ..case.clone() }).collect();
    let by_dscp = iptables::of_tos(Masked { value: tos as u32, mask: tos_mask as u32 }, inexact)?;
    bits.0.is_empty().then(|| cases::product(&by_proto, &by_dscp))
}
