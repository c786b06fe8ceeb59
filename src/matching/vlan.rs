//! A frame's two VLAN tags as one number, so that the frames with one outer tag are an interval.

use super::syntax::show_range;
use super::{Interval, Values};
use crate::units::{UnitError, integer};

pub const ID_BITS: u32 = 12;
const LAST: u128 = (1 << ID_BITS) - 1;

/// From the outermost; `None` for an untagged frame.
pub fn value(tags: &[u16]) -> Option<u128> {
    Some(u128::from(*tags.first()?) << ID_BITS | u128::from(tags.get(1).copied().unwrap_or(0)))
}

/// `7`, `100-199`, `200.5` or `200.5-9`.
pub fn parse(text: &str) -> Result<Interval, UnitError> {
    let ids = |text: &str, least| {
        let (low, high) = text.split_once(['-', '–']).unwrap_or((text, text));
        let low = integer(least..=LAST as u64)(low)?;
        Ok((u128::from(low), u128::from(integer(low..=LAST as u64)(high)?)))
    };
    let Some((outer, inner)) = text.split_once('.') else {
        return ids(text, 1).map(|(low, high)| (low << ID_BITS, high << ID_BITS | LAST));
    };
    let outer = u128::from(integer(1..=LAST as u64)(outer)?) << ID_BITS;
    ids(inner, 0).map(|(low, high)| (outer | low, outer | high))
}

pub fn show((low, high): Interval) -> String {
    match (low & LAST, high & LAST) {
        (0, LAST) => show_range((low >> ID_BITS, high >> ID_BITS), '-'),
        inner => format!("{}.{}", low >> ID_BITS, show_range(inner, '-')),
    }
}

/// Cut so that `show` can write each.
pub fn intervals(values: &Values) -> Vec<Interval> {
    let pieces = |&(low, high): &Interval| {
        let start = low.next_multiple_of(LAST + 1).min(high + 1);
        let end = ((high + 1) & !LAST).max(start);
        [(low, start), (start, end), (end, high + 1)].into_iter().filter(|(from, to)| from < to)
    };
    values.intervals().iter().flat_map(pieces).map(|(from, to)| (from, to - 1)).collect()
}
