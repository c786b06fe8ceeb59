//! The first-match order of a section, and the class that it gives a packet.

use super::Subject;
use crate::matching::{Case, CaseIndex, Family, Field, Item, Packet, Syntax, TCP, TcpKind, Values, interfaces};
use crate::policy::Choice;

/// A section's choices, ready for thousands of packets.
pub struct FirstMatch<'a> {
    pub choices: Vec<Choice<'a>>,
    index: CaseIndex<'a>,
    mask: u32,
}

impl<'a> FirstMatch<'a> {
    pub fn new(subject: &Subject<'a>) -> Self {
        let (choices, mut index) = (Vec::from_iter(subject.section.choices()), CaseIndex::default());
        choices.iter().for_each(|choice| index.push(choice.case));
        Self { choices, index, mask: subject.policy.mark_mask }
    }

    /// The place among the choices of the first that a `completed` packet satisfies.
    pub fn place(&self, packet: &Packet) -> usize {
        self.index.first(&self.masked(packet)).map_or(self.choices.len() - 1, |(place, _)| place)
    }

    pub fn choice(&self, packet: &Packet) -> Choice<'a> {
        self.choices[self.place(packet)]
    }

    /// Classes see only qosctl's bits of a mark.
    pub fn masked(&self, packet: &Packet) -> Packet {
        let mut packet = packet.clone();
        packet.0.entry(Field::Mark).and_modify(|mark| *mark = Item::one(mark.low as u32 & self.mask));
        packet
    }
}

/// Gives the packet the keys that every packet has a likely value for.
pub fn completed(packet: &Packet, full_length: u16) -> Packet {
    let mut packet = packet.clone();
    let is_icmpv6 = packet.value(Field::Proto) == Some(Family::V6.icmp().into());
    let family = packet.family().unwrap_or(if is_icmpv6 { Family::V6 } else { Family::V4 });
    packet.assume(Field::Family, family as u128);
    if packet.0.keys().any(|field| field.facts().protocols.contains(&TCP)) {
        packet.assume(Field::Proto, TCP);
    }
    if packet.value(Field::Proto) == Some(TCP.into()) {
        packet.assume(Field::Tcp, TcpKind::Data as u128);
    }
    // With the options that Linux sends.
    let length = match packet.value(Field::Tcp) {
        Some(kind) if kind == TcpKind::Syn as u128 => family.header_length() + 40,
        Some(kind) if kind == TcpKind::Ack as u128 => family.header_length() + 32,
        _ => full_length,
    };
    packet.assume(Field::Length, length);
    packet.assume(Field::Dscp, 0u8);
    packet.assume(Field::Local, packet.value(Field::Local).unwrap_or(0));
    packet
}

/// A packet of `region` with a value for each field that every packet has; `None` if none can exist.
pub fn example(region: &Case, full_length: u16, is_download: bool) -> Option<Packet> {
    let (mut packet, family) = (Packet::sample(region), region.family()?);
    let is_bare_ack = packet.value(Field::Tcp) == Some(TcpKind::Ack as u128);
    for (field, test) in region.tests() {
        if field.syntax() == Syntax::Interface && !test.negated {
            packet.0.insert(field, Item::one(interfaces::example(&test.values)?));
        }
        let header = u128::from(family.header_length());
        let domain = if field == Field::Length && is_bare_ack {
            Some((header + 20, header + 60))
        } else {
            field.domain(Some(family))
        };
        let Some(domain) = domain.map(Values::from) else { continue };
        let allowed = if test.negated { domain.without(&test.values) } else { domain.intersect(&test.values) };
        let (low, high) = *allowed.intervals().first()?;
        let value = match field.syntax() {
            // The first address of a network is seldom a host's, and no service has port 0.
            Syntax::Address if low < high && low.is_multiple_of(2) => low + 1,
            Syntax::Port => low.max(1).min(high),
            Syntax::Length => u128::from(full_length).clamp(low, high),
            _ => low,
        };
        let family = Some(family).filter(|_| field.syntax() == Syntax::Address);
        packet.0.insert(field, Item { family, ..Item::one(value) });
    }
    packet.0.entry(Field::Proto).and_modify(|proto| {
        if proto.low == family.icmp().into() {
            *proto = Item::ICMP;
        }
    });
    // The search also cuts by fields that turn out not to apply.
    let misfits: Vec<Field> = packet
        .0
        .keys()
        .copied()
        .filter(|field| !field.facts().protocols.is_empty() && !packet.can_have(*field))
        .collect();
    packet.0.retain(|field, _| !misfits.contains(field));
    packet.check(is_download).ok().map(|()| packet)
}
