//! nftables' own tables, as `nft --numeric list ruleset` prints them.

use super::{Access, Backend, Chain, Interfaces, Mark, MarkUse, Rule, Table, Target, number, words};
use crate::error::Error;
use crate::firewall::program;

/// nft also lists the tables of iptables-nft, but not all that their rules do, so the chains that
/// `known` has are left out.
pub fn read(known: &[Table], failures: &mut Vec<Error>) -> Vec<Table> {
    if program::find("nft").is_none() {
        return Vec::new();
    }
    let listing = program::run("nft", &["--numeric", "--stateless", "--terse", "list", "ruleset"], "");
    let mut tables = parse(&listing.map_err(|failure| failures.push(failure)).unwrap_or_default());
    tables.retain(|table| (&*table.family, &*table.name) != ("inet", "qosctl"));
    for table in &mut tables {
        let is_twin = |other: &&Table| {
            other.backend == Some(Backend::Nft) && (&other.family, &other.name) == (&table.family, &table.name)
        };
        for (name, _) in
            known.iter().filter(is_twin).flat_map(|twin| &twin.chains).filter(|(_, chain)| chain.base.is_some())
        {
            table.chains.remove(name);
        }
    }
    tables
}

fn parse(listing: &str) -> Vec<Table> {
    let mut tables: Vec<Table> = Vec::new();
    let mut lines = listing.lines();
    while let Some(line) = lines.next() {
        match (&words(line)[..], tables.last_mut()) {
            (["table", family, name, "{", ..], _) => {
                let (place, family, name) = (format!("nft {family} {name}"), family.to_string(), name.to_string());
                tables.push(Table { place, family, name, ..Table::default() });
            }
            (["\tflags", flags], Some(_)) if flags.contains("dormant") => {
                tables.pop();
                lines.find(|line| *line == "}");
            }
            (["\tchain", name, "{", ..], Some(table)) => {
                let body = lines.by_ref().take_while(|line| *line != "\t}").map(str::trim);
                table.chains.insert(name.to_string(), chain(body));
            }
            _ => {}
        }
    }
    tables
}

fn chain<'a>(body: impl Iterator<Item = &'a str>) -> Chain {
    let mut chain = Chain::default();
    for line in body {
        match &words(line)[..] {
            ["type", _, "hook", hook, rest @ ..] => {
                let priority = rest.windows(2).find(|pair| pair[0] == "priority");
                let priority = priority.and_then(|pair| pair[1].trim_end_matches(';').parse().ok());
                chain.base = Some((hook.to_string(), priority.unwrap_or(0)));
            }
            words => chain.rules.extend(rules(line, words)),
        }
    }
    chain
}

/// One for each chain that the rule can jump to, since a verdict map has several.
fn rules(text: &str, words: &[&str]) -> Vec<Rule> {
    let rests = || (0..words.len()).map(|index| &words[index..]);
    let target = |rest: &[&str]| match rest {
        ["jump" | "goto", chain, ..] => Some(Target::Jump(chain.trim_end_matches(',').into())),
        ["flow", "add" | "offload", ..] => Some(Target::Flowtable),
        _ => None,
    };
    let mut targets: Vec<Target> = rests().filter_map(target).collect();
    if targets.is_empty() {
        targets.push(Target::Other);
    }
    let rule = |target| Rule {
        text: text.into(),
        arrives_by: rests().find(|rest| matches!(rest[0], "iif" | "iifname")).and_then(|rest| interfaces(&rest[1..])),
        leaves_by: rests().find(|rest| matches!(rest[0], "oif" | "oifname")).and_then(|rest| interfaces(&rest[1..])),
        is_udp: rests()
            .any(|rest| matches!(rest, ["l4proto" | "protocol", "17" | "udp", ..] | ["udp", "sport" | "dport", ..])),
        marks: mark_uses(words),
        target,
    };
    targets.into_iter().map(rule).collect()
}

/// One value, or those between braces.
fn operands<'a>(rest: &[&'a str]) -> Vec<&'a str> {
    match rest {
        ["{", list @ ..] => {
            list.iter().take_while(|word| **word != "}").map(|word| word.trim_end_matches(',')).collect()
        }
        _ => Vec::from_iter(rest.first().copied()),
    }
}

/// `None` for a named set or a map, which could hold any.
fn interfaces(rest: &[&str]) -> Option<Interfaces> {
    let is_negated = rest.starts_with(&["!="]);
    let names = operands(&rest[usize::from(is_negated)..]).into_iter();
    let names = names.map(|name| Some(name.strip_prefix('"')?.strip_suffix('"')?.to_string()));
    Some(Interfaces { names: names.collect::<Option<_>>()?, is_negated })
}

fn mark_at<'a, 'b>(rest: &'a [&'b str]) -> Option<(Mark, &'a [&'b str])> {
    match rest {
        ["meta", "mark", rest @ ..] => Some((Mark::Packet, rest)),
        ["ct", "mark", rest @ ..] => Some((Mark::Connection, rest)),
        _ => None,
    }
}

/// Takes `& A | B ^ C` off the front: the bits that are kept, and those that are set or flipped.
fn arithmetic(rest: &mut &[&str]) -> (u32, u32) {
    let (mut kept, mut value) = (u32::MAX, 0);
    while let [operator @ ("&" | "|" | "^"), operand, after @ ..] = *rest {
        match (*operator, number(operand)) {
            ("&", Some(operand)) => kept &= operand,
            (_, operand) => value |= operand.unwrap_or(0),
        }
        *rest = after;
    }
    (kept, value)
}

fn mark_uses(words: &[&str]) -> Vec<MarkUse> {
    let (mut uses, mut rest) = (Vec::new(), words);
    while !rest.is_empty() {
        let Some((mark, after)) = mark_at(rest) else {
            rest = &rest[1..];
            continue;
        };
        rest = after;
        let ["set", source @ ..] = rest else {
            uses.extend(tests(mark, &mut rest));
            continue;
        };
        let Some((from, after)) = mark_at(source) else {
            // A constant, or a map's results.
            let results = source.windows(2).filter(|pair| pair[0] == ":").map(|pair| pair[1].trim_end_matches(','));
            let values = source.first().copied().into_iter().chain(results).filter_map(number);
            let value = values.fold(0, |bits, value| bits | value);
            uses.push(MarkUse { mark, access: Access::Set, value, mask: u32::MAX });
            continue;
        };
        rest = after;
        let (kept, value) = arithmetic(&mut rest);
        uses.push(match from == mark {
            true => MarkUse { mark, access: Access::Set, value, mask: !kept | value },
            // Whatever part is copied, the whole mark is overwritten.
            false => MarkUse { mark, access: Access::Copy, value, mask: u32::MAX },
        });
    }
    uses
}

fn tests(mark: Mark, rest: &mut &[&str]) -> Vec<MarkUse> {
    let (kept, _) = arithmetic(rest);
    if let ["==" | "!=" | "<" | "<=" | ">" | ">=" | "vmap", after @ ..] = *rest {
        *rest = after;
    }
    let test = |operand: &str| {
        let (value, length) = operand.split_once('/').unwrap_or((operand, "32"));
        let prefix = u32::MAX.checked_shl(32u32.checked_sub(length.parse().ok()?)?).unwrap_or(0);
        // Of a range, the top has the most bits.
        let value = number(value.rsplit('-').next()?)?;
        Some(MarkUse { mark, access: Access::Test, value, mask: kept & prefix })
    };
    operands(rest).into_iter().filter_map(test).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use {Access::*, Mark::*};

    #[test]
    fn reads_which_bits_a_rule_uses() {
        const ALL: u32 = u32::MAX;
        let cases: [(&str, &[_]); 8] = [
            ("meta mark & 0x00ff0000 == 0x00040000 accept", &[(Packet, Test, 0x4_0000, 0xff_0000)]),
            ("ct mark != 0x01000000/8", &[(Connection, Test, 0x100_0000, 0xff00_0000)]),
            ("meta mark { 0x00000001, 0x00000002 }", &[(Packet, Test, 1, ALL), (Packet, Test, 2, ALL)]),
            ("meta mark set meta mark & 0xff04ffff | 0x00040000", &[(Packet, Set, 0x4_0000, 0xff_0000)]),
            ("meta mark set meta mark ^ 0x00004000", &[(Packet, Set, 0x4000, 0x4000)]),
            ("meta mark 0x0000ca6c ct mark set meta mark", &[(Packet, Test, 0xca6c, ALL), (Connection, Copy, 0, ALL)]),
            (
                "meta mark set ip saddr map { 10.0.0.1 : 0x00000001, 10.0.0.2 : 0x02000000 }",
                &[(Packet, Set, 0x200_0001, ALL)],
            ),
            ("accept comment \"meta mark set 0xff000000\"", &[]),
        ];
        for (text, expected) in cases {
            let uses = mark_uses(&words(text)).into_iter().map(|used| (used.mark, used.access, used.value, used.mask));
            assert_eq!(uses.collect::<Vec<_>>(), expected, "{text}");
        }
    }

    #[test]
    fn a_dormant_table_is_left_out() {
        let table = |name: &str, flags: &str| {
            format!(
                "table inet {name} {{\n{flags}\tchain c {{\n\t\ttype filter hook forward priority -5; policy accept;\n\t}}\n}}\n"
            )
        };
        let tables = parse(&(table("awake", "") + &table("asleep", "\tflags dormant\n")));
        assert_eq!(tables.len(), 1);
        assert_eq!((&*tables[0].name, &tables[0].chains["c"].base), ("awake", &Some(("forward".into(), -5))));
    }
}
