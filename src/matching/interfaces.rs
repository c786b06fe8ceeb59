//! Interfaces' names as numbers, so that the names with one beginning are an interval.

use super::{Interval, Names, Values};
use crate::units::UnitError;

/// At the end of a name in a policy, it stands for any ending.
pub const WILDCARD: char = '*';
const LONGEST: usize = 15;

/// The kernel's rule for a device's name.
pub fn check(name: &str) -> Result<String, UnitError> {
    let is_illegal = |c: char| c == '/' || c == ':' || c.is_whitespace() || c.is_control();
    if matches!(name, "" | "." | "..") || name.len() > LONGEST || name.contains(is_illegal) {
        return Err(UnitError::new(
            format!("`{}` cannot be an interface's name", name.escape_debug()),
            "write it as `ip link` shows it: at most 15 bytes, with no space, colon or slash",
        ));
    }
    Ok(name.into())
}

/// A pattern as it is, or the name that the firewall knows the device by.
pub fn present_name(text: &str, names: &dyn Names) -> Result<String, UnitError> {
    let start = text.strip_suffix(WILDCARD).unwrap_or(text);
    if (start.is_empty() && !text.is_empty()) || start.contains(WILDCARD) {
        let fix = "write the names' common beginning and one final `*`, such as `\"guest*\"`";
        return Err(UnitError::new(format!("`{}` is no pattern of names", text.escape_debug()), fix));
    }
    check(text).map(|name| names.interface_behind(&name).unwrap_or(name))
}

pub fn number(name: &str) -> u128 {
    u128::from_be_bytes(std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0)))
}

/// A name, which may end in `wildcard`.
pub fn parse(pattern: &str, wildcard: char) -> Interval {
    match pattern.strip_suffix(wildcard) {
        Some(start) => beginning(number(start), start.len()),
        None => (number(pattern), number(pattern)),
    }
}

pub fn fits(pattern: &str, name: &str) -> bool {
    let (low, high) = parse(pattern, WILDCARD);
    pattern == name || (low..=high).contains(&number(name))
}

pub fn show((low, high): Interval, wildcard: char) -> String {
    let name = String::from_utf8_lossy(&low.to_be_bytes()).trim_end_matches('\0').to_string();
    if low == high { name } else { format!("{name}{wildcard}") }
}

/// All names that share so many bytes with this one.
fn beginning(name: u128, length: usize) -> Interval {
    let ending = u128::MAX.unbounded_shr(8 * length as u32);
    (name & !ending, name | ending)
}

/// The fewest names and patterns that hold all the values. They hold more where a pattern has lost some names.
pub fn outline(values: &Values) -> Vec<Interval> {
    let mut found: Vec<Interval> = Vec::new();
    for &(low, high) in values.intervals() {
        while let Some(next) = found.last().map_or(Some(low), |(_, end)| Some(end.checked_add(1)?.max(low)))
            && next <= high
        {
            // No name ends in 0xff, so only a pattern can have brought that value.
            let pattern = (0..=LONGEST).map(|length| beginning(next, length)).find(|(_, end)| values.contains(*end));
            found.push(pattern.unwrap_or((next, next)));
        }
    }
    found
}

/// The names and patterns that `outline` adds to the values.
pub fn gaps(values: &Values) -> Values {
    Values::from_iter(outline(&Values::from_iter(outline(values)).without(values)))
}

/// Parts that are each their outline less their gaps.
pub fn layers(values: &Values) -> Vec<Values> {
    let inner = |outer: &Values| Some(outer.intersect(&gaps(outer))).filter(|inner| !inner.is_empty());
    std::iter::successors(Some(values.clone()), inner).map(|layer| layer.without(&gaps(&layer))).collect()
}

/// A name that someone could give a device.
pub fn example(values: &Values) -> Option<u128> {
    let tries = |(low, _): &Interval| {
        let start = String::from_iter(low.to_be_bytes().into_iter().take_while(u8::is_ascii_graphic).map(char::from));
        ["", "0", "1", "x", "x0"].map(|ending| format!("{start}{ending}"))
    };
    let names = values.intervals().iter().flat_map(tries).filter(|name| check(name).is_ok());
    names.map(|name| number(&name)).find(|name| values.contains(*name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(patterns: &str) -> Values {
        patterns.split(' ').map(|pattern| parse(pattern, '*')).collect()
    }

    fn spelt(values: &Values) -> String {
        Vec::from_iter(outline(values).into_iter().map(|name| show(name, '*'))).join(" ")
    }

    #[test]
    fn any_set_is_told_by_patterns_and_their_exceptions() {
        assert_eq!(spelt(&set("eth0* eth1* eth2 lan")), "eth0* eth1* eth2 lan");
        let values = set("g* lan0").without(&set("g gue* gx").without(&set("guest* guess")).union(&set("guest1")));
        let told = Vec::from_iter(layers(&values).iter().map(|layer| [spelt(layer), spelt(&gaps(layer))]));
        assert_eq!(told, [["g* lan0", "g gue* gx"], ["guess guest*", "guest1"]]);
        assert_eq!(example(&set("g*").without(&set("g g0"))), Some(number("g1")));
    }
}
