//! The kinds that have one attribute for each parameter: codel, fq_codel, cake, fq, pie and fq_pie.
//!
//! Every parameter is always sent, since one that is left out keeps its old value.

use crate::model::{Discipline, Kind, Role, Unit};
use crate::netlink::attributes::{Bytes, View};

/// How a parameter differs from a plain 32-bit attribute.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Word,
    Wide,
    Byte,
    Log2,
    Nanoseconds,
    /// Two bytes, in this attribute and the next.
    BytePair,
    /// True by being there.
    Flag,
}
use Form::{Byte, BytePair, Flag, Log2, Nanoseconds, Wide, Word};

#[rustfmt::skip]
fn attributes(kind: Kind) -> &'static [(&'static str, u16, Form)] {
    match kind {
        Kind::Codel => &[("target", 1, Word), ("limit", 2, Word), ("interval", 3, Word), ("ecn", 4, Word), ("ce_threshold", 5, Word)],
        Kind::FqCodel => &[
            ("target", 1, Word), ("limit", 2, Word), ("interval", 3, Word), ("ecn", 4, Word), ("flows", 5, Word),
            ("quantum", 6, Word), ("ce_threshold", 7, Word), ("drop_batch", 8, Word), ("memory_limit", 9, Word),
            ("ce_threshold_selector", 10, BytePair),
        ],
        Kind::Cake => &[
            ("bandwidth", 2, Wide), ("diffserv", 3, Word), ("framing", 4, Word), ("isolation", 5, Word),
            ("overhead", 6, Word), ("rtt", 7, Word), ("target", 8, Word), ("autorate-ingress", 9, Word),
            ("memlimit", 10, Word), ("nat", 11, Word), ("raw", 12, Flag), ("wash", 13, Word), ("mpu", 14, Word),
            ("ingress", 15, Word), ("ack-filter", 16, Word), ("split-gso", 17, Word), ("fwmark", 18, Word),
        ],
        Kind::Fq => &[
            ("limit", 1, Word), ("flow_limit", 2, Word), ("quantum", 3, Word), ("initial_quantum", 4, Word),
            ("pacing", 5, Word), ("maxrate", 7, Word), ("buckets", 8, Log2), ("refill_delay", 9, Word),
            ("orphan_mask", 10, Word), ("low_rate_threshold", 11, Word), ("ce_threshold", 12, Word),
            ("timer_slack", 13, Nanoseconds), ("horizon", 14, Word), ("beyond_horizon", 15, Byte),
        ],
        Kind::Pie => &[
            ("target", 1, Word), ("limit", 2, Word), ("tupdate", 3, Word), ("alpha", 4, Word), ("beta", 5, Word),
            ("ecn", 6, Word), ("bytemode", 7, Word), ("dq_rate_estimator", 8, Word),
        ],
        Kind::FqPie => &[
            ("limit", 1, Word), ("flows", 2, Word), ("target", 3, Word), ("tupdate", 4, Word), ("alpha", 5, Word),
            ("beta", 6, Word), ("quantum", 7, Word), ("memory_limit", 8, Word), ("ecn_prob", 9, Word),
            ("ecn", 10, Word), ("bytemode", 11, Word), ("dq_rate_estimator", 12, Word),
        ],
        _ => &[],
    }
}

pub fn encode(discipline: &Discipline, with_fixed: bool) -> Bytes {
    let is_fixed = |name| discipline.kind.params().iter().any(|param| param.name == name && param.role == Role::Fixed);
    let sent = attributes(discipline.kind).iter().filter(|(name, ..)| with_fixed || !is_fixed(*name));
    sent.fold(Bytes::default(), |bytes, &(name, id, form)| {
        let value = discipline.get(name);
        match form {
            Word => bytes.attr_u32(id, value as u32),
            Wide => bytes.attr(id, &value.to_ne_bytes()),
            Byte => bytes.attr(id, &[value as u8]),
            Log2 => bytes.attr_u32(id, value.max(1).ilog2()),
            Nanoseconds => bytes.attr_u32(id, (value * 1000) as u32),
            BytePair => bytes.attr(id, &[(value >> 8) as u8]).attr(id + 1, &[value as u8]),
            Flag if value == 0 => bytes,
            Flag => bytes.attr_u32(id, 0),
        }
    })
}

/// A parameter that the kernel does not dump keeps its default.
pub fn decode(mut discipline: Discipline, options: View) -> Discipline {
    for &(name, id, form) in attributes(discipline.kind) {
        let dumped = options.get(id).map(View::number);
        let value = match (form, dumped) {
            (Flag, _) => dumped.is_some().into(),
            (_, None) => continue,
            (Log2, Some(log)) => 1 << log.min(31),
            (Nanoseconds, Some(nanos)) => nanos / 1000,
            (BytePair, Some(high)) => high << 8 | options.at(id + 1).number(),
            (_, Some(value)) => value,
        };
        let unit = discipline.kind.params().iter().find(|param| param.name == name).map(|param| param.unit);
        // The kernel rounds these times down on the way in, and again on the way out.
        let value = match unit {
            Some(Unit::CodelTime) => value + u64::from(value * 1000 % 1024 != 0),
            Some(Unit::PieTime) => value.next_multiple_of(8),
            _ => value,
        };
        discipline.set(name, value);
    }
    discipline
}
