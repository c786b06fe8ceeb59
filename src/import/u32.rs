//! A u32 filter's keys, which are only bits at offsets, as the fields that they stand for.

use std::collections::BTreeMap;

use crate::firewall::{ACK_IS_NEAREST, dscps_of_tos};
use crate::matching::{Case, Family, Field, Interval, PROTOCOLS_WITH_PORTS, TCP, TcpKind, UDP, Values};
use crate::model::{Masked, U32Key};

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

    /// The values of a field of which only the leading bits are tested; all if none is.
    fn range(&mut self, byte: i64, width: u8) -> Option<Interval> {
        let (value, mask) = self.take(8 * byte, width.into());
        let untested = !mask & u128::MAX >> (128 - width);
        (untested & untested.wrapping_add(1) == 0).then_some((value, value | untested))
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
    let uncounted = family.pick(0, header as u128);
    let (shortest, longest) = bits.range(length_at, 16)?;
    let ranges = [
        (Field::Src, bits.range(src_at, family.address_bits())?),
        (Field::Dst, bits.range(dst_at, family.address_bits())?),
        (Field::Sport, bits.range(header, 16)?),
        (Field::Dport, bits.range(header + 2, 16)?),
        (Field::Length, (shortest + uncounted, (longest + uncounted).min(u16::MAX.into()))),
    ];
    let mut case =
        ranges.into_iter().try_fold(Case::of_family(family), |case, (field, range)| case.and(field, range))?;
    let kind = match bits.take(8 * (header + 13), 8) {
        (_, 0) => None,
        (SYN, SYN) => Some(TcpKind::ANY_SYN),
        (ACK, _) if longest < 128 => {
            *inexact = Some(ACK_IS_NEAREST);
            Some(TcpKind::Ack.alone())
        }
        _ => return None,
    };

    let has_ports = case.test(Field::Sport).or(case.test(Field::Dport)).is_some();
    let protocols = match (proto_mask, proto as u8) {
        (0xff, TCP) | (0, _) if kind.is_some() => Values::one(TCP),
        (0, _) if has_ports => Values::each([TCP, UDP]),
        (0, _) => (0, 255).into(),
        (0xff, proto) if proto != 0 && kind.is_none() && (!has_ports || PROTOCOLS_WITH_PORTS.contains(&proto)) => {
            Values::one(proto)
        }
        _ => return None,
    };
    let dscps = dscps_of_tos(Masked { value: tos as u32, mask: tos_mask as u32 }, inexact)?;
    case = case.and(Field::Proto, protocols)?.and(Field::Dscp, dscps)?;
    case = kind.into_iter().try_fold(case, |case, kind| case.and(Field::Tcp, kind))?;
    bits.0.is_empty().then(|| vec![case])
}
