//! One of qosctl's own rules as nft lists it.

use super::cases;
use super::rule::{self, Masked, Rule, Target, Test, handle, number};
use crate::policy::{Case, Family, PROTOCOLS, TcpKind, parse_network, parse_range};

pub fn parse(text: &str) -> Rule {
    // A set becomes one word, with commas between its elements.
    let words = rule::words(&text.replace("{ ", "").replace(" }", "").replace(" . ", ".").replace(", ", ","));
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    let mut rule = Rule::default();
    let mut rest = &words[..];
    while !rest.is_empty() {
        match statement(rest, &mut rule).or_else(|| test(rest, &mut rule)) {
            Some(used) => rest = &rest[used..],
            None => {
                rule.tests.push((Test::Unknown(rest[0].into()), false));
                rest = &rest[1..];
            }
        }
    }
    rule
}

/// Like `test`, it returns how many words it took.
fn statement(words: &[&str], rule: &mut Rule) -> Option<usize> {
    let mark = |kept: &str, set: &str| {
        let (kept, value) = (number::<u32>(kept)?, number(set)?);
        Some(Target::Mark(Masked { value, mask: !kept | value }))
    };
    let (target, used) = match *words {
        ["comment", text, ..] => {
            rule.comment = Some(text.into());
            return Some(2);
        }
        ["meta", "mark", "set", "meta", "mark", "&", kept, "|", set, ..] => (mark(kept, set)?, 9),
        ["meta", "mark", "set", "meta", "mark", "&", kept, ..] => (mark(kept, "0")?, 7),
        ["meta", "mark", "set", "meta", "mark", "|", set, ..] => (mark("0xffffffff", set)?, 7),
        ["meta", "mark", "set", value, ..] => (mark("0", value)?, 4),
        ["meta", "priority", "set", class, ..] => (Target::Classify(handle(class)?), 4),
        ["return", ..] => (Target::Return, 1),
        ["goto", chain, ..] => (Target::Goto(chain.into()), 2),
        [_, side, "vmap", set] | [_, side, "&", _, "vmap", set] => {
            (Target::LookUp { set: set.strip_prefix('@')?.into(), is_source: side == "saddr" }, words.len())
        }
        _ => return None,
    };
    rule.target = target;
    Some(used)
}

fn test(words: &[&str], rule: &mut Rule) -> Option<usize> {
    let any = Case::default;
    let family = || cases::of_family(if words[0] == "ip6" { Family::V6 } else { Family::V4 });
    let one = |case| Test::Packet(vec![case]);
    let tcp = |kind| one(Case { proto: Some(crate::policy::TCP), tcp: Some(kind), ..any() });
    let (test, used) = match *words {
        ["iifname", name, ..] => (Test::In(name.into()), 2),
        ["oifname", name, ..] => (Test::Out(name.into()), 2),
        ["ip" | "ip6", "version" | "length.@th,96,8", _, ..] => (one(family()), 3),
        ["ip" | "ip6", side @ ("saddr" | "daddr"), network, ..] => {
            (one(cases::of_address(parse_network(network).ok()?, side == "saddr")), 3)
        }
        ["ip" | "ip6", "dscp", dscp, ..] => (one(Case { dscp: Some(number(dscp)?), ..family() }), 3),
        ["meta", "l4proto", proto, ..] => (one(Case { proto: Some(number(proto)?), ..any() }), 3),
        [proto, side @ ("sport" | "dport"), list, ..] => {
            let proto = PROTOCOLS.iter().find(|(name, _)| *name == proto).map(|(_, number)| *number);
            let sport = list.split(',').map(|range| parse_range(range).ok()).collect::<Option<_>>()?;
            let case = Case { proto, sport, ..any() };
            (one(if side == "sport" { case } else { case.reversed() }), 3)
        }
        ["tcp", "flags", "0x10", "/", _, ..] => (tcp(TcpKind::Ack), 5),
        ["tcp", "flags", "0x2", ..] => (tcp(TcpKind::Syn), 3),
        ["meta", "skuid", uid, ..] => (one(Case { user: Some(number(uid)?), ..any() }), 3),
        ["meta", "length", range, ..] => (one(Case { length: Some(parse_range(range).ok()?), ..any() }), 3),
        ["ct", "bytes", ">=", bytes, ..] => (one(Case { conn_bytes: Some(number(bytes)?), ..any() }), 4),
        ["meta", "mark", "&", mask, "==", value, ..] => {
            (Test::Mark(Masked { value: number(value)?, mask: number(mask)? }), 6)
        }
        ["meta", "mark", prefix, ..] => {
            let (value, length) = prefix.split_once('/').unwrap_or((prefix, "32"));
            let mask = !u32::MAX.checked_shr(number(length)?).unwrap_or(0);
            (Test::Mark(Masked { value: number(value)?, mask }), 3)
        }
        _ => return None,
    };
    rule.tests.push((test, false));
    Some(used)
}
